"""The `diagnose` stage: run a task's candidate plans in both the model and the simulator."""

from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.plan import EvaluationContext, PlanJobSpec
from rayprh.store.parquet import to_parquet


class DiagnoseJobSpec(PlanJobSpec):
    """A model's planning settings, and the number of candidate plans per task."""

    candidates: int


def compute_partitions(job: Job[DiagnoseJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store one row per candidate for the task of each partition."""
    from rayprh.planning import ModelPolicy
    from rayprh.planning.diagnosis import diagnose_task

    evaluation = context.job_state or EvaluationContext(job, context)
    assert isinstance(evaluation.policy, ModelPolicy)
    for partition in partitions:
        task = evaluation.task_sampler.sample_task(job.get_number(partition))
        columns = diagnose_task(evaluation.world, evaluation.policy, task, job.spec.candidates)
        context.get_artifact(job).write(partition, {"rows.parquet": to_parquet(columns)})


STAGE = Stage(
    "diagnose",
    version=1,
    run=compute_partitions,
    runner="actor",
    load_state=EvaluationContext,
    startup_seconds=3.0,
)
