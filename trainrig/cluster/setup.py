"""Bringing each host's stack up to date, through a reboot if its driver needs one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from textwrap import indent

from trainrig.cluster.build_cache import BuildCache, open_build_cache
from trainrig.cluster.connect import BOOT_SECONDS, ConnectionGroup
from trainrig.cluster.select import TargetHosts
from trainrig.cluster.workspace import Workspace
from trainrig.events import Progress, StepFinished
from trainrig.images.stack import Stack, StackError, Target, driver_question, resolve_stack
from trainrig.inventories.retry import Backoff, retry
from trainrig.inventories.schema import Inventory, StackRequest
from trainrig.inventories.vocabulary import Step
from trainrig.remote.agent import disks, limits, machine
from trainrig.remote.agent.protocol import BucketStep, StackSpec, StepEvent
from trainrig.remote.errors import LoginRefused, RemoteError, Unreachable
from trainrig.remote.parallel import on_each
from trainrig.remote.session import Session
from trainrig.remote.tasks import run_steps

Stacks = dict[Session, Stack]


class StepFailed(RemoteError):
    events: Sequence[StepEvent] = ()


class NoDeadline(StepFailed):
    """The machine would not end itself, so it must not be left up."""


def choose_stacks(group: ConnectionGroup, workspace: Workspace) -> Stacks:
    resolved: dict[Target, Stack] = {}
    targets = {session: _target(group, session, group.context.yes) for session in group.sessions}
    for session, target in targets.items():
        if target not in resolved:
            resolved[target] = _resolve(session, workspace, target)
    return {session: resolved[target] for session, target in targets.items()}


def _target(group: ConnectionGroup, session: Session, may_change_driver: bool) -> Target:
    host = session.host
    return Target(
        group.info[session].facts,
        host.accelerator,
        host.user_space,
        region=None if host.user_space else group.target.region,
        has_deadline=group.target.rented and bool(host.machine_id),
        may_change_driver=may_change_driver,
    )


def _resolve(session: Session, workspace: Workspace, target: Target) -> Stack:
    try:
        return resolve_stack(workspace.inventory, target, workspace.requirements)
    except StackError as error:
        raise StackError(f"{session.host.name}: {error.message}", error.remedy) from None


def prove_deadline(group: ConnectionGroup) -> None:
    """For when set-up, which begins with this, is skipped."""
    if not (cluster := group.target.cluster) or not group.target.rented:
        return
    bare = Inventory(provider=cluster.inventory.provider, stack=StackRequest(tensorflow="none", cuda="none"))

    def prove(session: Session) -> None:
        stack = resolve_stack(bare, Target(group.gather_facts(session).facts, has_deadline=True), {})
        run_host_steps(group, session, stack.steps[:1], {}, lambda event: None)

    group.each(prove)


def stale_stacks(group: ConnectionGroup, stacks: Stacks) -> Stacks:
    def is_current(session: Session) -> bool:
        installed = group.info[session].stack
        return bool(installed and installed.verified and installed.spec == stack_spec(stacks[session]))

    return {session: stack for session, stack in stacks.items() if not is_current(session)}


class Bystander:
    """Work that goes on beside set-up. This one does none."""

    def on_step(self, session: Session, event: StepEvent) -> None:
        pass

    def paused(self, session: Session) -> AbstractContextManager[object]:
        """Returns what is held while the host reboots."""
        return nullcontext()


def use_local_disks(group: ConnectionGroup, stacks: Stacks) -> None:
    """Has each machine that was rented keep its Python packages on its local disk, which it mounts."""

    def use(session: Session) -> None:
        if note := session.call(disks.place_stack):
            group.context.note(f"[{session.host.name}] {note}")

    with_packages = [s for s, stack in stacks.items() if any(step.name == "python" for step in stack.steps)]
    if group.target.rented:
        on_each(use, [s for s in with_packages if s.host.machine_id and not s.host.user_space])


def install(
    group: ConnectionGroup, stacks: Stacks, workspace: Workspace, bystander: Bystander | None = None
) -> None:
    """A host whose new driver shows other cards gets another stack, which replaces its entry in `stacks`."""
    if not stacks:
        return
    context = group.context
    for label in dict.fromkeys(stack.label for stack in stacks.values() if stack.steps):
        context.note(f"Setting up the {label}")
    with (
        open_build_cache(group.target.cluster) as builds,
        context.progress("Setting up", "steps") as progress,
    ):
        _Installer(group, stacks, workspace, builds, progress, bystander or Bystander()).run()


def run_host_steps(
    group: ConnectionGroup,
    session: Session,
    steps: Sequence[Step | BucketStep],
    secrets: Mapping[str, str],
    on_step: Callable[[StepEvent], None],
    stack: StackSpec | None = None,
    late_check: str = "",
) -> dict[str, str]:
    """Each step's outcome. A failure is raised with the end of its log."""
    name = session.host.name

    def report(event: StepEvent) -> None:
        on_step(event)
        if event.note:
            group.context.note(f"[{name}] {event.step}: {event.note}")
        elif event.outcome:
            group.context.emit(StepFinished(name, event.step, event.outcome, event.seconds))

    events = run_steps(session, group.target.folder, steps, secrets, report, stack, late_check)
    if failed := [event for event in events if event.outcome == "failed"]:
        error = (NoDeadline if failed[0].step == "deadline" else StepFailed)(
            "\n".join(f"{name}: the step '{e.step}' failed:\n{indent(e.tail, '    ')}" for e in failed),
            "\n".join(f"The whole log is {event.log} on {name}." for event in failed if event.log),
        )
        error.events = failed
        raise error
    return {event.step: event.outcome for event in events}


def start_idle_timer(target: TargetHosts, session: Session) -> None:
    """The hosts of a TPU slice are one machine, so only the first may end it."""
    if target.rented and target.cluster and (seconds := target.cluster.inventory.limits.idle):
        first = next((h for h in target.cluster.hosts if h.machine_id == session.host.machine_id), None)
        if first and first.name == session.host.name:
            session.call(limits.start_idle_timer, seconds=seconds)


class _Installer:
    def __init__(
        self,
        group: ConnectionGroup,
        stacks: Stacks,
        workspace: Workspace,
        builds: BuildCache,
        progress: Progress,
        bystander: Bystander,
    ) -> None:
        self._group, self._stacks, self._workspace = group, stacks, workspace
        self._builds, self._progress, self._bystander = builds, progress, bystander
        self._first = next(iter(stacks))
        self._rebooted: set[Session] = set()
        self._new_drivers: set[Session] = set()
        for session, stack in stacks.items():
            for step in stack.steps:
                progress.part((session, step.name))(0, 1)

    def run(self) -> None:
        sessions, steps = list(self._stacks), self._stacks[self._first].steps
        if finished := self._finished_earlier():
            self._builds.fetch_from(finished, steps)
        if len(sessions) > 1 and self._builds.missing(self._first, steps):
            on_each(self._while_first_builds, sessions)
            self._builds.fetch_from(self._first, steps)
        on_each(self._complete, sessions)
        if self._group.target.cluster:
            self._builds.fetch_from(self._first, steps)

    def _finished_earlier(self) -> Session | None:
        """A host that already has the stack, and so has what the others would build or resolve."""
        wanted = self._stacks[self._first].fingerprint
        for session in self._group.sessions:
            installed = self._group.info[session].stack
            if session not in self._stacks and installed and installed.spec.fingerprint == wanted:
                return session
        return None

    def _while_first_builds(self, session: Session) -> None:
        """The first host goes as far as its last cached step, and the others as far as their first."""
        steps = self._stacks[session].steps
        if cached := [index for index, step in enumerate(steps) if step.shares]:
            self._builds.send_to(session, steps)
            self._run(session, cached[-1] + 1 if session is self._first else cached[0])

    def _complete(self, session: Session) -> None:
        self._builds.send_to(session, self._stacks[session].steps)
        self._run(session)
        if session in self._new_drivers and not session.host.machine_id:
            # Only a working driver tells a display card from the others.
            self._group.gather_facts(session)
            before = stack_spec(self._stacks[session])
            self._allow_driver_change(session)
            if stack_spec(self._stacks[session]) != before:
                self._run(session)

    def _allow_driver_change(self, session: Session) -> None:
        self._stacks[session] = _resolve(session, self._workspace, _target(self._group, session, True))

    def _run(self, session: Session, only_first: int | None = None) -> None:
        try:
            self._run_through_reboot(session, only_first)
        except StepFailed as error:
            if not (action := next(filter(None, (driver_question(e.tail) for e in error.events)), None)):
                raise
            self._group.context.confirm(f"{session.host.name} is your own machine. May trainrig {action}?")
            self._allow_driver_change(session)
            self._run_through_reboot(session, only_first)

    def _run_through_reboot(self, session: Session, only_first: int | None) -> None:
        stack, secrets = self._stacks[session], self._workspace.secrets
        steps, spec = stack.steps[:only_first], stack_spec(stack) if only_first is None else None
        check = stack.late_check

        def count(event: StepEvent) -> None:
            self._bystander.on_step(session, event)
            if event.outcome:
                self._progress.part((session, event.step))(1, 1)
            if event.step == "driver" and event.outcome in ("changed", "reboot"):
                self._new_drivers.add(session)

        while "reboot" in run_host_steps(self._group, session, steps, secrets, count, spec, check).values():
            if session in self._rebooted:
                raise RemoteError(
                    f"{session.host.name} asks for another reboot, so the first did not help.",
                    "Log in and look at `nvidia-smi` and `sudo dmesg`.",
                )
            self._rebooted.add(session)
            with self._bystander.paused(session):
                _reboot(self._group, session)
                use_local_disks(self._group, {session: stack})


def _reboot(group: ConnectionGroup, session: Session) -> None:
    host, before = session.host, group.info[session].facts.boot_id
    if host.user_space:
        raise RemoteError(f"{host.name}: a step asked for a reboot, and this host is your own computer.")
    if busy := next((job for job in group.gather_facts(session).jobs if job.running), None):
        raise RemoteError(f"{host.name} needs a reboot, and is busy with run {busy.run}.", "Wait for it.")
    if not host.machine_id:
        group.context.confirm(
            f"{host.name} is your own machine, and needs a reboot to load its driver. Reboot it?"
        )
    group.context.note(f"[{host.name}] rebooting")
    session.call(machine.reboot, from_boot=before)

    def log_in_after_reboot() -> None:
        session.close()
        if group.gather_facts(session).facts.boot_id == before:
            raise Unreachable(f"{host.name} is still shutting down.")

    try:
        retry(log_in_after_reboot, (Unreachable, LoginRefused), Backoff(2, 3, timeout=BOOT_SECONDS))
    except (Unreachable, LoginRefused):
        message = f"{host.name} has not come back {BOOT_SECONDS // 60} minutes after its reboot."
        raise RemoteError(message, "Look at its console.") from None
    start_idle_timer(group.target, session)


def stack_spec(stack: Stack) -> StackSpec:
    """The variables tell the trainer which devices it must find."""
    env = {}
    if "tensorflow" in stack.versions:
        kind, count = (stack.accelerator.kind, stack.accelerator.count) if stack.accelerator else ("cpu", 1)
        env = {"TRAINRIG_ACCELERATOR": kind, "TRAINRIG_ACCELERATOR_COUNT": str(count)}
    return StackSpec(stack.fingerprint, stack.activate, env)
