"""Computes a study serially in this process, without Ray or the scheduler."""

from rayprh.study.status import StudyStatus, save_sweep_record


def run_pending_jobs(study, run_job, stages=None):
    """Call `run_job(job, partitions)` for the pending jobs of `stages`, or all, and return its results."""
    results = {}
    save_sweep_record(study)
    for job, partitions in StudyStatus(study).pending.items():
        if stages is None or job.stage.name in stages:
            results[job] = run_job(job, partitions)
            study.get_artifact(job).write_manifest(job.label, job.cache_key_fields)
    return results
