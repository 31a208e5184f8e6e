import numpy as np
import pytest
from tiny import STUDY, write_study

import fsodbench
from fsodbench.data.sampling.shots import sample_shots, write_shots
from fsodbench.errors import DataError


def test_novel_only_lists_sample_base_shots_by_seed(tmp_path):
    def plan_dataset(**dataset):
        return fsodbench.plan_study(write_study(tmp_path / "study.toml", dataset=STUDY["dataset"] | dataset))

    sampled = plan_dataset().data.splits["1"]
    listed = sample_shots(sampled.train, sampled.split.novel, 2, seed=9)
    write_shots(sampled.train, listed, path := tmp_path / "2shot.json")
    with pytest.raises(DataError, match=sampled.split.base[0]):
        plan_dataset(shot_lists=str(path))

    plan = plan_dataset(shot_lists=str(path), listed="novel")
    base, novel = np.split(plan.data.splits["1"].select_shot_rows(2, 0), [2 * len(sampled.split.base)])
    assert base.tolist() == sampled.select_shot_rows(2, 0)[: len(base)].tolist()
    assert set(novel) == set(listed) != set(sampled.select_shot_rows(2, 0)[len(base) :])
    assert plan.protocol.shot_source.startswith("novel classes' lists")
