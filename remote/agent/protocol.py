"""The messages that the laptop and the agent exchange.

A request is a call of one of the agent's functions, `session.call(jobs.stop, ...)`, so its signature is the
contract. Its arguments and result are JSON values and these messages. Where a docstring names a file, the
fields are that file's format, which agents of other versions read and write too.
"""

from __future__ import annotations

from ..snapshots.model import Part
from .wire import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    StopReason = Literal["user", "peer", "notice", "deadline", "shutdown", "move", "fault", "withdrawn"]
    StepOutcome = Literal["", "ok", "changed", "reboot", "failed", "skipped"]


RESUMED_ELSEWHERE = ("notice", "shutdown", "move", "fault")
"""The reasons for a stop after which `run` starts the job on other machines."""
SIZE_LIMIT = 50 * 10**9
"""Of what a job writes to its working folder, in bytes."""


# Detached tasks: jobs and set-up


class StopRequest(Message):
    """`stop.json`."""

    reason: StopReason
    kill_at: float


class Outcome(Message):
    """`end.json` (with the time of writing, `ended`), `outcome.json`, and a rank's end in a bucket."""

    exit_code: int
    reason: StopReason | None
    job_ended: float


class TurnRecord(Message):
    """`turn.json`, of a job that may have to wait or that holds only some cards."""

    waiting: bool = False
    waits_for: str = ""
    started: float | None = None
    cards: list[int] | None = None


class JobEvent(Message):
    """An entry of `events.json`. Its times are the host's."""

    kind: str
    text: str
    start: float
    end: float


class TaskState(Message):
    state: Literal["absent", "running", "ended"]
    reason: StopReason | Literal["lost"] | None = None
    """Why it was asked to stop. "lost" means that its supervisor died."""
    exit_code: int | None = None
    job_ended: float | None = None
    ended: float | None = None
    """Later than `job_ended` by the last upload to the bucket."""
    ended_ago: float = 0
    """Seconds since `job_ended`."""
    has_extra: bool = False
    """An earlier release has left results in the run's `extra` folder."""
    events: int = 0
    """How many it has on record."""
    has_usage: bool = False
    writers: list[int] | None = None
    """The ranks that are known here to have written more than logs."""
    waiting: bool = False
    """The job has not begun. If the task has ended, it never did."""
    waits_for: str = ""
    started_ago: float = 0
    cards: list[int] | None = None
    """Unset when it holds the whole host."""


# Buckets


class Storage(Message):
    """A location in a bucket, and how to reach it. Also a run record's `storage`."""

    url: str
    region: str | None = None
    """The machines' region, which need not be the bucket's."""
    profile: str | None = None
    """The user's cloud profile. Hosts use their machine's role instead."""
    is_own: bool = False
    """It is the cluster's own bucket. Hosts reach it by their role, whatever keys or endpoint the job has."""


class CheckBucket(Message):
    storage: Storage


class DownloadData(Message):
    run: str
    data: dict[str, Storage]
    """By path in the project."""
    own_machine: bool
    """We rented it, so its blank disks may be formatted."""
    versions: dict[str, str] | None = None
    """For each path whose folder was uploaded from the user's computer, the version that the run has."""


class ListSnapshots(Message):
    """Fences earlier attempts off, and lists the parts that they have left."""

    run: str
    storage: Storage
    attempt: int


class RestoreOutput(Message):
    """Downloads what the restore that is under way lacks."""

    run: str
    storage: Storage


class UploadCode(Message):
    run: str
    """Or the grid, whose trials share their code."""
    storage: Storage
    tree: str
    version: str
    size_limit: int
    """Larger files are data, and only their digests are kept."""


class UploadOutput(Message):
    run_folder: str
    attempt_folder: str
    storage: Storage
    rank: int
    host: str
    size_limit: int = SIZE_LIMIT


class BucketCheckpoint(Message):
    """`bucket.json`: the newest save that has reached the bucket."""

    written_at: float
    size: int
    copy_seconds: float
    evidence: str | None = None


# Set-up


class ScriptStep(Message):
    """The host's part of `inventories.vocabulary.Step`."""

    name: str
    script: str
    needs: list[str]
    timeout_seconds: float


class BucketStep(Message):
    name: str
    task: CheckBucket | DownloadData | ListSnapshots | RestoreOutput | UploadCode
    env: dict[str, str]
    timeout_seconds: float = 86400
    stack: StackSpec | None = None
    """The stack whose bucket client to use, if the rest of it is still being installed."""


class StepEvent(Message):
    """One line of a set-up's log: a step started, left a note, made progress or ended."""

    step: str
    started: bool = False
    note: str = ""
    outcome: StepOutcome = ""
    seconds: float = 0
    tail: str = ""
    log: str = ""
    done_bytes: int = 0
    total_bytes: int = 0


class StackSpec(Message):
    """`stack.json` (with the `boot_id` of the set-up, and `InstalledStack.check`)."""

    fingerprint: str
    activate: str
    env: dict[str, str]


class InstalledStack(Message):
    spec: StackSpec
    verified: bool
    """True until a reboot, or until the cache is cleared."""
    check: str = ""
    """The script that verifies it, if that was left to the next job."""


# Jobs


class PeerGroup(Message):
    """How a host finds the other hosts of a job. Rank 0 listens at `address` and `port`."""

    address: str
    port: int
    token: str
    own_address: str
    tf_config: str | None
    """For `launcher: direct`."""
    size: int = 0
    """How many hosts must be ready before any begins. Zero when each begins at once."""
    place: int = 0
    """How many must be ready before this one takes its cards."""
    private_key: str = ""
    """With its certificate, for the files that pass between the hosts before a restart."""


class Card(Message):
    number: int
    """As nvidia-smi lists it."""
    uuid: str | None


class CardRequest(Message):
    among: list[Card]
    count: int | None
    """Unset for the whole host."""
    alone: bool = False
    """With the whole host: also wait for other accounts' jobs that have taken it whole."""


class MpiHost(Message):
    address: str
    port: int
    user: str
    host_key: str
    slots: int
    entry: list[str]
    folder: str


class MpiPlan(Message):
    hosts: list[MpiHost]
    public_key: str
    private_key: str = ""
    """Sent to rank 0 only."""


class NoticeSource(Message):
    """The host's part of `inventories.providers.PreemptionNotice`."""

    service: str
    path: str
    warning_seconds: int
    token_header: str | None
    headers: dict[str, str]
    value: str | None


class Terminal(Message):
    """The user's, which an interactive job's own terminal imitates."""

    term: str
    rows: int
    columns: int


class Fingerprint(Message):
    """An entry of `fingerprints.json`, by which one form of a secret is recognised."""

    length: int
    salt: str
    checksum: int
    digest: str


class Spending(Message):
    so_far: float
    hourly: float
    currency: str


class Recipients(Message):
    """Where the messages about a run or a grid go. It is never written to a disk."""

    addresses: list[str]
    subject: str
    """The id of the run or the grid."""
    heading: str
    """What each message begins with."""
    patience: float
    """For how many seconds a silent loop is still taken to be there."""
    trials: int
    """The size of the grid, or zero for a single run."""
    params: dict[str, str]
    spending: Spending | None
    """That of the cluster."""


class Notification(Message):
    to: Recipients
    event: str
    text: str


class Release(Message):
    """Lets the host end its machine once the bucket has the job's results."""

    after_seconds: float
    """How long a loop has to send another job."""
    keeps_failed: bool
    machines: list[str]
    """Each rank's machine."""


class Stage(Message):
    name: str
    command: list[str]


class HostJob(Message):
    """One host's part of one attempt of a run. `command` holds placeholders for `secrets`."""

    run: str
    attempt: int
    project: str
    command: list[str]
    rank: int
    host: str
    """The host's name as a file name, for its folders in the bucket."""
    env: dict[str, str]
    secrets: dict[str, str]
    rented: bool
    """Watch for the machine's deadline."""
    grace: float
    """Seconds between SIGTERM and SIGKILL on the other hosts, once this one has failed."""
    deadline_margin: float
    peers: PeerGroup | None = None
    mpi: MpiPlan | None = None
    storage: Storage | None = None
    notice: NoticeSource | None = None
    """Where to watch for a preemption (a spot reclaim)."""
    submitted_from: str = ""
    """The project's path on the laptop."""
    terminal: Terminal | None = None
    left_out: list[str] | None = None
    """Paths in the working folder that hold no results."""
    size_limit: int = SIZE_LIMIT
    cards: CardRequest | None = None
    queue: bool = False
    ports: list[int] | None = None
    """Kept from other jobs for as long as this one waits or runs."""
    stack: InstalledStack | None = None
    """The one that was set up for it. Unset for whichever is installed."""
    data_of: str = ""
    """The run that downloaded `job.data`, if another."""
    fingerprints: list[Fingerprint] | None = None
    notify: Recipients | None = None
    ranks: int = 1
    marker: str | None = None
    """`job.marker`."""
    stages: list[Stage] | None = None
    """They run in place of `command`."""
    retries: int = 0
    stall: float | None = None
    gets_py_spy: str = ""
    """A script that prints the path of that program."""

    @property
    def restarts(self) -> bool:
        return bool(self.retries or self.stall)

    release: Release | None = None


class JobRecord(Message):
    """`job.json`, and a bucket manifest's `job`. It holds no secrets."""

    run: str
    attempt: int
    project: str
    command: list[str]
    rank: int
    started: float
    submitted_from: str = ""
    """Left out of the manifest."""


class JobStatus(JobRecord):
    task: TaskState = TaskState("absent")
    in_bucket: bool = False

    @property
    def running(self) -> bool:
        """Or waiting to."""
        return self.task.state == "running"


class OutputListing(Message):
    digests: dict[str, str]
    foreign_links: list[str]
    """Links that lead out of the folder. They are not sent."""


class Offer(Message):
    parts: list[Part | str]
    """One that the reader knows is given by its key."""
    now: float


# The host


class GpuInfo(Message):
    pci_id: str
    name: str | None = None
    compute_capability: str | None = None
    uuid: str | None = None
    memory_mib: int | None = None
    mig: bool = False


class HostDescription(Message):
    """See `remote.host_info.HostInfo`, which the laptop makes from it."""

    system: str
    arch: str
    os_id: str
    os_version: str
    python: str
    boot_id: str
    gpus: list[GpuInfo]
    cuda_visible_devices: str | None
    cuda_device_order: str | None
    hostname: str
    address: str
    ssh_port: int
    free_ports: list[int]
    folder: str
    cache: str
    entry: list[str]
    stack: InstalledStack | None
    trees: dict[str, str | None]
    jobs: list[JobStatus]
    now: float


class GpuUsage(Message):
    name: str
    busy_percent: int | None
    used_mib: int | None
    total_mib: int | None


class JobReport(Message):
    job: JobStatus
    place: int | None
    """In the queue, from 1."""
    progress: str
    """The text of the job's `progress.json`, which may hold anything."""
    bucket: BucketCheckpoint | None
    snapshot_problem: str
    stage: str | None
    step_age: float | None
    """The seconds since its last step, if it has reported one in this attempt."""
    step_seconds: float
    """About the longest time between its last reports."""
    warning: str
    restored: dict[str, str] | None
    """The `snapshot` that it began from, its `evidence`, and both as `text`."""


class HostStatus(Message):
    gpus: list[GpuUsage]
    jobs: list[JobReport]
    """Those that run, then those that wait. With none of either, the latest."""
    deadline: int | None
    now: float
