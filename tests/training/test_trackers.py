"""The arguments that reach a tracker's library. wandb is mocked, since starting it takes several seconds."""

import shutil
import sys
from unittest.mock import Mock

import pytest
from accelerate import tracking

import ncd
from tests.networks import USER_RECIPE


@pytest.mark.parametrize("project", ["my-project", ""])
def test_wandb_gets_the_users_project_one_id_and_the_run_directory(raven_pack, tmp_path, monkeypatch, project):
    new_ids = iter(["first", "second"])
    wandb = Mock(init=Mock(side_effect=lambda **arguments: Mock(id=arguments.get("id") or next(new_ids))))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(tracking, "_available_trackers", [tracking.LoggerType.WANDB])
    monkeypatch.setenv("WANDB_PROJECT", project)
    monkeypatch.delenv("WANDB_NAME", raising=False)
    for steps in (1, 2, 3, 1):
        run = ncd.fit(raven_pack, tmp_path / "run", USER_RECIPE, batch_size=4, steps=steps, tracker="wandb")
        if steps == 3:
            shutil.rmtree(run.path)
    expected = {"project": project or "ncd", "name": "run", "dir": str(run.trackers_path), "resume": "allow"}
    resumed = expected | {"id": "first"}
    assert [call.kwargs for call in wandb.init.call_args_list] == [expected, resumed, resumed, expected]
