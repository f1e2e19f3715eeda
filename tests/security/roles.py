"""Whom each RPC serves, written apart from the handlers' rules. What is not here takes an admin.

Every RPC has a story in tests/input/stories.py, which test_teams.py plays with each role.
"""

_TRAINERS, _VIEWERS, _MEMBERS = {"trainer", "member"}, {"viewer", "member"}, {"member"}
# A guest has been sent a link to one job.
_GUESTS = _VIEWERS | {"guest"}


def _each(roles, service, methods):
    return {f"{service}/{method}": roles for method in methods.split()}


ROLES = {
    **_each(_VIEWERS, "Operations", "FollowEvents ListDeadLetters GetVersions"),
    "Passes/IssueSignIn": _VIEWERS,
    **_each(_MEMBERS, "JobLinks", "CreateJobLink ListJobLinks WithdrawJobLink"),
    "Tokens/GetCaller": _TRAINERS | _GUESTS,
    **_each(_TRAINERS, "Reports", "Join Report Leave GetTime UploadCapture"),
    **_each(_GUESTS, "Jobs", "GetJob FindJob ListRuns ListMembers ReadBatches ReadProfiles"),
    **_each(_VIEWERS, "Jobs", "ListJobs ReadCapture"),
    "Jobs/DeleteJob": _MEMBERS,
    **_each(_GUESTS, "Diagnoses", "Diagnose ListDiagnoses"),
    **_each(_GUESTS, "Diffs", "DiffRuns SummarizeRun"),
    **_each(_GUESTS, "JobViews", "ListRunRows GetCharts"),
    "JobViews/SearchJobs": _VIEWERS,
    "ErrorOutputs/ReadErrorOutput": _VIEWERS,
    "Fleet/GetFleet": _VIEWERS,
    "Live/GetUse": _VIEWERS,
    **_each(_TRAINERS, "TraceSwitches", "Watch Acknowledge"),
    **_each(_GUESTS, "TraceSwitches", "GetSwitches ListChanges"),
    **_each(_MEMBERS, "TraceSwitches", "SetSwitches StartCapture"),
    "TrainingDataTrace/ModifyTrainingDataTraceSwitch": _MEMBERS,
    "TrainingDataTrace/GetTrainingDataTraceSwitch": _VIEWERS,
    "TrainingDataTrace/SubscribeDataTraceSwitch": _TRAINERS,
    **_each(_GUESTS, "Advisor", "Advise ListPlans"),
    "Advisor/ListAdvice": _VIEWERS,
    **_each(_TRAINERS, "Brain", "persist_metrics optimize"),
    "Brain/get_job_metrics": _VIEWERS,
    **_each(_VIEWERS, "Experiments", "Plan GetExperiment ListExperiments GetTrial GetResource"),
    **_each(_VIEWERS, "Experiments", "ReadLog ExportExperiment"),
    **_each(_MEMBERS, "Experiments", "Tune Apply PauseExperiment ResumeExperiment"),
    **_each(_MEMBERS, "Experiments", "StopExperiment DeleteExperiment"),
    **_each(_VIEWERS, "ExperimentViews", "SearchExperiments GetImportance"),
    **_each(_VIEWERS, "Benchmarks", "GetResults Compare ListOperators GetOperator"),
    **_each(_MEMBERS, "Benchmarks", "AnnounceBuilds Reparse"),
    "Callers/Attend": _MEMBERS,
    "Speedups/StartSpeedup": _MEMBERS,
    "Speedups/FindSettings": _TRAINERS,
    "DB/SaveResult": _TRAINERS,
    "DB/GetResult": _VIEWERS,
    **_each(_TRAINERS, "v1.beta1.Suggestion", "GetSuggestions ValidateAlgorithmSettings"),
    **_each(_TRAINERS, "suggestion.Suggestion", "GetSuggestions ValidateAlgorithmSettings"),
}
# With the local runner, the stories' requests would run a command as the services' user.
RUN_COMMANDS = {
    *("Experiments/Tune", "Experiments/Apply", "Experiments/ResumeExperiment"),
    "Benchmarks/AnnounceBuilds",
}
# These answer with nothing of any team's.
OF_NO_TEAM = (
    "Operations/GetVersions",
    "Tokens/GetCaller",
    "Reports/GetTime",
    "Experiments/Plan",
    "v1.beta1.",
    "suggestion.",
)
