import json


def test_resume_keeps_the_preset_of_the_checkpoint(meshattn, motions, tmp_path):
    command = "train", "recovery", "--motions", motions, "--out", tmp_path / "run", "--device=cpu", "--json"
    options = "--batch=1", "--points=512", "--no-bfloat16"
    meshattn(*command, *options, "--steps=1", "--preset=gpu")
    record = json.loads(meshattn(*command, *options, "--steps=2", "--resume"))
    assert (record["preset"], record["learning_rate"], record["steps"]) == ("gpu", 2.5e-3, 2)


def test_ablate_runs_only_the_named_variants_and_keeps_its_preset(meshattn, motions, tmp_path):
    command = "ablate", "recovery", "--motions", motions, "--validation", motions, "--out", tmp_path / "run"
    options = "--steps=1", "--batch=2", "--window=1", "--no-bfloat16", "--device=cpu", "--json"
    assert "--variant must be one of paper, " in meshattn(*command, *options, "--variant=other")
    scores = json.loads(meshattn(*command, *options, "--variant=plain-averaging", "--preset=gpu"))
    assert list(scores["mave_mm"]) == ["plain-averaging"]
    assert json.loads(meshattn(*command, *options, "--variant=plain-averaging")) == scores
    assert "with preset gpu, not cpu" in meshattn(*command, *options, "--preset=cpu")
