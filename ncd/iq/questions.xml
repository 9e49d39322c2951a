<?xml version='1.0' encoding='utf-8'?>
<bank>
  <question suite="built-in" id="1" category="Sequence" kind="sequence">
    <stem>3, 7, 15, 31, ?</stem>
    <option>47</option>
    <option>63</option>
    <option>62</option>
    <option>59</option>
    <key>2</key>
  </question>
  <question suite="built-in" id="2" category="Sequence" kind="sequence">
    <stem>2, 3, 5, 9, 17, ?</stem>
    <answer>33</answer>
  </question>
  <question suite="built-in" id="3" category="Sequence" kind="sequence">
    <stem>1, 20, 3, 17, 5, 14, 7, ?</stem>
    <option>9</option>
    <option>12</option>
    <option>11</option>
    <option>10</option>
    <key>3</key>
  </question>
  <question suite="built-in" id="4" category="Sequence" kind="sequence">
    <stem>2, 5, 7, 12, ( ), 31</stem>
    <answer>19</answer>
  </question>
  <question suite="built-in" id="5" category="Sequence" kind="sequence">
    <stem>1/2, 3/5, 5/8, 7/11, ?</stem>
    <option>9/14</option>
    <option>9/13</option>
    <option>8/14</option>
    <option>11/14</option>
    <key>1</key>
  </question>
  <question suite="built-in" id="6" category="Sequence" kind="sequence">
    <stem>3, 6, 18, 72, ?</stem>
    <option>144</option>
    <option>216</option>
    <option>288</option>
    <option>360</option>
    <key>4</key>
  </question>
  <question suite="built-in" id="7" category="Sequence" kind="sequence">
    <stem>5 10 26 50 122 ?</stem>
    <option>145</option>
    <option>170</option>
    <option>197</option>
    <option>226</option>
    <key>2</key>
  </question>
  <question suite="built-in" id="8" category="Sequence" kind="sequence">
    <stem>B, E, H, K, ?</stem>
    <answer>N</answer>
  </question>
  <question suite="built-in" id="9" category="Verbal" kind="analogy">
    <stem>Kitten is to cat as foal is to</stem>
    <option>horse</option>
    <option>barn</option>
    <option>calf</option>
    <option>saddle</option>
    <key>1</key>
  </question>
  <question suite="built-in" id="10" category="Verbal" kind="analogy">
    <stem>Lisbon is to Portugal as Oslo is to</stem>
    <option>Finland</option>
    <option>fjord</option>
    <option>Norway</option>
    <option>Stockholm</option>
    <key>3</key>
  </question>
  <question suite="built-in" id="11" category="Verbal" kind="analogy">
    <stem>Painter is to brush as carpenter is to</stem>
    <option>forest</option>
    <option>saw</option>
    <option>table</option>
    <option>plumber</option>
    <key>2</key>
  </question>
  <question suite="built-in" id="12" category="Verbal" kind="analogy">
    <stem>page : book</stem>
    <option>wheel : road</option>
    <option>ink : paper</option>
    <option>petal : flower</option>
    <option>shelf : dust</option>
    <key>3</key>
  </question>
  <question suite="built-in" id="13" category="Verbal" kind="classification">
    <stem>Which is the odd one out?</stem>
    <option>violin</option>
    <option>cello</option>
    <option>hammer</option>
    <option>flute</option>
    <key>3</key>
  </question>
  <question suite="built-in" id="14" category="Verbal" kind="classification">
    <stem>Which is the odd one out?</stem>
    <option>oak</option>
    <option>birch</option>
    <option>maple</option>
    <option>salmon</option>
    <option>willow</option>
    <key>4</key>
  </question>
  <question suite="built-in" id="15" category="Verbal" kind="classification">
    <stem>Which word does not belong?
copper, zinc, cotton, nickel</stem>
    <answer>cotton</answer>
  </question>
  <question suite="built-in" id="16" category="Verbal" kind="synonym">
    <stem>Which word is closest in meaning to RAPID?</stem>
    <option>swift</option>
    <option>rough</option>
    <option>narrow</option>
    <option>late</option>
    <key>1</key>
  </question>
  <question suite="built-in" id="17" category="Verbal" kind="synonym">
    <stem>Which word is closest in meaning to MEND?</stem>
    <option>break</option>
    <option>send</option>
    <option>borrow</option>
    <option>repair</option>
    <key>4</key>
  </question>
  <question suite="built-in" id="18" category="Verbal" kind="synonym">
    <stem>weary</stem>
    <option>eager</option>
    <option>tired</option>
    <option>careful</option>
    <option>strange</option>
    <key>2</key>
  </question>
  <question suite="built-in" id="19" category="Other" kind="other">
    <stem>A rope is cut into 5 pieces. How many cuts does that take?</stem>
    <option>4</option>
    <option>5</option>
    <option>6</option>
    <key>1</key>
  </question>
  <question suite="built-in" id="20" category="Sequence" kind="misfit">
    <stem>Which number does not fit? 4, 9, 16, 24, 36, 49</stem>
    <answer>24</answer>
  </question>
  <question suite="built-in" id="21" category="Verbal" kind="antonym">
    <stem>Which word is most opposite to SCARCE?</stem>
    <option>rare</option>
    <option>plentiful</option>
    <option>frightened</option>
    <option>costly</option>
    <key>2</key>
  </question>
</bank>
