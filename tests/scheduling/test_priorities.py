"""The phases that order a study's jobs."""

from rayprh.engine.scheduling.priorities import Phase, assign_phases


def test_replicate_seed_stays_supporting_after_the_first_seed_is_complete(example, tmp_path):
    jobs = example(tmp_path, "seeds=[0, 1]").jobs
    pending_jobs = [job for job in jobs if job.tags.seed == 1 and job.stage.name in ("train", "plan")]
    assert set(assign_phases(pending_jobs).values()) == {Phase.SUPPORTING}
    assert {assign_phases(jobs)[job] for job in jobs if (job.tags.seed, job.tags.role) == (0, "model")} == {
        Phase.MAIN
    }
