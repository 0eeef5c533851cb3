"""Each fault starts a night on the host and disturbs it, at a moment drawn from `random`."""

import signal
import time
from contextlib import suppress

import pytest

from sft_core.training.checkpoints import complete_steps, folder_of
from tests.chaos.host import MAX_STEPS, OUTPUTS, SAVE_STEPS
from tests.support.commands import wait_for


def reach(host, step, random):
    """Some moment of that step. `loop` is the part of train between its first and last checkpoint,
    which is nearly all of a real training and little of a tiny one."""
    host.start("train" if step == "loop" else step)
    if step == "loop":
        host.wait_for_checkpoint(random.randrange(2 * SAVE_STEPS, MAX_STEPS // 2))
        time.sleep(random.uniform(0, 0.2))
    else:
        host.wait_for_step(step)
        usual = next(each.seconds for each in host.undisturbed.steps if each.name == step)
        time.sleep(random.uniform(0, 0.6 * usual))


def kill(victim):
    def fault(host, step, random):
        reach(host, step, random)
        host.process(victim).kill()

    return fault


def stall(host, step, random):
    reach(host, step, random)
    host.process("worker").send_signal(signal.SIGSTOP)


def reboot(host, step, random):
    reach(host, step, random)
    for process in host.user.processes():
        with suppress(Exception):
            process.kill()
    wait_for(lambda: not host.user.processes(), 30)
    host.server.wait()
    host.serve()


def delete_database(host, step, random):
    reach(host, step, random)
    server = host.process("server")
    for file in host.user.home.glob("prefect/prefect.db*"):
        file.unlink(missing_ok=True)
    wait_for(lambda: not server.is_running(), 60)


def cut_checkpoint(host, step, random):
    kill("flow")(host, step, random)
    host.assert_no_process_is_left()
    [work] = {each.parent for each in host.user.home.glob("work/*/checkpoint-*")}
    _spoil(folder_of(work, complete_steps(work)[0]), random, cut=True)


def damage_output(host, step, random):
    for kind in OUTPUTS.get(step, (step,))[:1]:
        for folder in sorted((host.user.home / "outputs" / kind).iterdir()):
            _spoil(folder, random, cut=random.random() < 0.5)
    host.start()


def fill_disk(host, step, random):
    if not host.has_own_disk:
        pytest.skip("mounting a small disk needs root")
    reach(host, step, random)
    ballast, flow = host.user.home / "ballast", host.process("flow")
    with ballast.open("wb", buffering=0) as file:
        if step == "loop":  # Filling the disk can take longer than the rest of a tiny training.
            worker = host.process("worker")
            worker.suspend()
            _fill(file)
            worker.resume()
        deadline = time.monotonic() + 25
        while flow.is_running() and time.monotonic() < deadline:
            _fill(file)
            time.sleep(0.05)
    ballast.unlink()


def hub_fault(host, what, random):
    route, fault = what.split()
    host.start()
    host.hub.faults[route] = [int(fault) if fault.isdecimal() else fault] * random.randint(1, 2)


def _fill(file):
    with suppress(OSError):
        while file.write(bytes(1 << 20)):
            pass


def _spoil(folder, random, cut):
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.stat().st_size]
    file = random.choice(files)
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2] if cut else bytes([content[0] ^ 1]) + content[1:])
