"""The pack format, and the code that writes, reads and verifies packs."""
