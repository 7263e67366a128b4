"""The bodies of requests and responses, which the server and the client share."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.measure.trial import Outcome

MAX_SECONDS = 24 * 3600
MAX_TRIALS = 1_000_000
MAX_PRIORITY = 100

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Scope = Literal["read", "tune", "admin"]
OPEN_STATES = ("queued", "running")
Text = Annotated[str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
Filter = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
Item = TypeVar("Item")


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(None, description="Pass as `cursor` for the next page")


class Problem(BaseModel):
    """RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = None


class JobBudget(Request):
    """For each value of M. The search stops at whichever limit comes first."""

    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    seconds: float | None = Field(None, gt=0, le=MAX_SECONDS)


class JobRequest(Request):
    workload: dict[str, Any] = Field(examples=[{"m": 16, "n": 4096, "k": 4096, "dtype": "bf16"}])
    arch: Text | None = None
    gpu: Text | None = None
    intrinsics: list[Text] = Field([], max_length=64)
    budget: JobBudget = JobBudget()
    draft: bool = False
    retune: bool = False
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)


class Revocation(Request):
    reason: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000, pattern=r"^[^\x00]*$")
    ]


class Dispatch(BaseModel):
    max_m: int
    kernel_id: str


class Progress(BaseModel):
    trials_done: int
    trials_planned: int | None
    workloads_done: int
    workloads: int


class Job(BaseModel):
    id: str
    name: str
    state: State
    workload: dict[str, Any]
    arch: str
    gpu: str | None
    intrinsics: list[str]
    budget: JobBudget
    draft: bool
    priority: int
    requester: str | None = Field(None, description="The name of the token that asked first, and has not withdrawn")
    position: int | None = Field(None, description="While queued: from 1, among the jobs for the same workers")
    progress: Progress
    waiting_for: str | None
    worker: str | None
    error: str | None
    dispatch: list[Dispatch]
    spans: list[Span] = Field([], description="By rising M. They may name kernels that `dispatch` does not")
    kernel_id: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class JobTrial(BaseModel):
    m: int
    number: int
    schedule: Schedule
    outcome: Outcome
    time_us: float | None
    detail: str
    elapsed_s: float


class Worker(BaseModel):
    id: str
    host: str
    gpu: str | None
    arch: str | None
    job_id: str | None
    heartbeat_at: datetime
    fault: str | None = Field(None, description="Why it cannot work. Its host keeps starting it again")
    draining: bool = Field(False, description="It stops when its job ends")


class IntrinsicEntry(BaseModel):
    name: str
    family: str
    min_arch: str
    types: list[str]
    offset_factors: dict[str, int]
    ptx: str
    note: str
    applies: bool | None = None
    reason: str | None = None
