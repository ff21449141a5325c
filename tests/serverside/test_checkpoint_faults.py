"""Whatever befalls a checkpoint, the last good one stays, and a loss is reported."""

import dataclasses
import json
import random
import shutil
import subprocess
import sys

import msgspec
import pytest
import xxhash

import aps
from aps.base.processes import python
from aps.protocol import messages as m
from aps.serverside.checkpoint import manifest
from tests.support.children import server_process
from tests.support.jobs import Job, eventually, free_port, ones, zeros
from tests.support.saving import save

ADD = {"optimizer": aps.Add()}
DIE_AT = """
import os, shutil, sys
from aps.serverside.checkpoint import folder, shardfile
from aps.cli import main
owner, name, calls = {stage}
real = getattr(owner, name)
def doomed(*arguments, **options):
    global calls
    if not (calls := calls - 1):
        os.kill(os.getpid(), 9)
    return real(*arguments, **options)
setattr(owner, name, doomed)
main()
"""


async def restored(serve, *folders):
    jobs = [await serve(checkpoint_dir=folder) for folder in folders]
    [value] = set(await jobs[0].read(zeros(1000), address=[job.address for job in jobs]))
    return value


def own_disks(shared, *folders):
    for index, folder in enumerate(folders):
        shutil.copytree(shared, folder, ignore=shutil.ignore_patterns(f"shard-{1 - index}-*"))
    return folders


@pytest.mark.parametrize(
    ("stage", "survives"),
    [
        ("shardfile.FileWriter, 'write', 1", 3),
        ("shardfile, '_sync', 1", 3),  # before the file's rename
        ("shardfile, '_sync', 2", 3),  # after it
        ("shardfile, '_sync', 4", 3),  # before the manifest's
        ("shardfile, '_sync', 5", 4),
        ("shutil, 'rmtree', 1", 4),
    ],
)
@pytest.mark.long
async def test_a_kill_at_any_stage_leaves_a_whole_checkpoint(
    serve, family, tmp_path, stage, survives
):
    await save(tmp_path, 3, servers=1)
    command = [
        sys.executable,
        "-c",
        DIE_AT.format(stage=stage),
        "serve",
        f"--checkpoint-dir={tmp_path}",
    ]
    address = family.spawn(command, stdout=subprocess.PIPE, text=True).stdout.readline().split()[-1]
    with pytest.raises(aps.UnavailableError):
        async with aps.Client(zeros(1000), ones(1000), address=address, timeout=1) as ps:
            ps.send_grad()
            await ps.checkpoint()
    assert await restored(serve, tmp_path) == survives


async def test_servers_get_the_files_that_they_lack_from_each_other(serve, tmp_path):
    await save(tmp_path / "shared", 2)
    folders = own_disks(tmp_path / "shared", tmp_path / "a", tmp_path / "b")
    assert await restored(serve, *reversed(folders)) == 2


async def test_one_manifest_is_enough(serve, tmp_path):
    await save(tmp_path / "shared", 2)
    folders = own_disks(tmp_path / "shared", tmp_path / "a", tmp_path / "b")
    (folders[0] / "checkpoint-000002/manifest.json").unlink()  # as a kill at the commit leaves it
    assert await restored(serve, *folders) == 2


@pytest.mark.parametrize(
    ("mishap", "cure", "complaint"),
    [
        ("head -c 2M /dev/zero >{0}/junk", "rm {0}/junk", "No space left on device"),
        (
            "mount --bind {0} {0}; mount -o remount,bind,ro {0}",
            "umount {0}",
            "Read-only file system",
        ),
    ],
    ids=["full", "read-only"],
)
async def test_training_outlasts_a_disk_that_takes_nothing(
    family, alone, tmp_path, mishap, cure, complaint
):
    script = 'mount -t tmpfs -o size=1M none "$0"; "$@" & while read -r c; do eval "$c"; echo; done'
    serve = python("aps", "serve", f"--checkpoint-dir={tmp_path}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    shell = family.spawn(["unshare", "-rm", "sh", "-c", script, tmp_path, *serve], **pipes)
    address, param = shell.stdout.readline().split()[-1], zeros(1000)

    def run(command):
        print(command.format(tmp_path), file=shell.stdin)
        return shell.stdout.readline().strip()

    async with aps.Client(param, ones(1000), address=address, **ADD) as ps:
        await ps.checkpoint()
        good = run("cat {0}/*/* | cksum | tr -d '\\n'")
        run(mishap)
        with pytest.raises(aps.CheckpointError, match=complaint):
            await ps.checkpoint()
        await ps.step()
        assert complaint in subprocess.check_output(python("aps", "status", address), text=True)
        refusal = subprocess.run(python("aps", "stop", address), capture_output=True, text=True)
        assert "still running" in refusal.stderr
        run(cure)
        assert run("cat {0}/*/* | cksum | tr -d '\\n'") == good
        await ps.step()
        assert (await ps.checkpoint(), param[0]) == (4, 2)


def truncate(data):
    return data[:-9]


def flip(data):
    return data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]


@pytest.mark.parametrize("damage", [truncate, flip])
@pytest.mark.parametrize("name", ["shard-1-of-2.safetensors", "manifest.json"])
async def test_damage_falls_back_loudly_and_at_last_refuses(serve, tmp_path, caplog, damage, name):
    await save(tmp_path, 2)
    files = sorted(tmp_path.glob(f"*/{name}"))
    files[1].write_bytes(damage(files[1].read_bytes()))
    async with Job(1, checkpoint_dir=tmp_path) as job:
        assert (await job.read(zeros(1000)) == 1).all()
    assert "restored from checkpoint 1: checkpoint 2 can't be used" in caplog.text
    files[0].write_bytes(damage(files[0].read_bytes()))
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    with pytest.raises(aps.CheckpointError, match=r"no checkpoint .* is intact"):
        async with aps.server.Server(checkpoint_dir=tmp_path):
            pass
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*")}


async def test_one_shard_from_an_older_checkpoint_is_a_reported_gap(serve, tmp_path, caplog):
    await save(tmp_path / "shared", 3)
    folders = own_disks(tmp_path / "shared", tmp_path / "a", tmp_path / "b")
    shutil.rmtree(folders[1] / "checkpoint-000003")
    assert await restored(serve, *folders) == 2
    assert "from checkpoint 2: checkpoint 3 can't be used" in caplog.text


@pytest.mark.parametrize("mistake", ["one lost", "one too few", "another job's"])
async def test_folders_that_do_not_fit_are_never_started_afresh(serve, tmp_path, mistake):
    await save(tmp_path / "shared", 1)
    await save(tmp_path / "other", 1)
    a, _ = own_disks(tmp_path / "shared", tmp_path / "a", tmp_path / "b")
    folders = {"one lost": (a, tmp_path / "c"), "one too few": (a,)}
    with pytest.raises(
        aps.CheckpointError, match="Every file must be" if mistake in folders else "different jobs"
    ):
        await restored(serve, *folders.get(mistake, (a, tmp_path / "other")))


async def test_a_folder_in_use_or_of_another_model_is_refused(serve, tmp_path):
    await save(tmp_path, 1)
    job = await serve(checkpoint_dir=tmp_path)
    with pytest.raises(aps.MismatchError, match="restored from checkpoint 1; for a new job"):
        await job.join(zeros(5))
    with pytest.raises(aps.CheckpointError, match="in use by another job"):
        await restored(serve, tmp_path)


async def test_a_newer_format_is_refused_and_not_passed_over(family, tmp_path):
    await save(tmp_path, 2)
    newest = tmp_path / "checkpoint-000002/manifest.json"
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"format": 4}))
    with pytest.raises(aps.ApsError, match=r"has format 4.*upgrade aps"):
        await server_process(family, f"--checkpoint-dir={tmp_path}")


async def test_a_checkpoint_needs_a_folder_on_every_server(serve, tmp_path):
    keeper, other = await serve(checkpoint_dir=tmp_path), await serve()
    ps = await keeper.join(zeros(4), address=[keeper.address, other.address])
    for client in ps, await (await serve()).join(zeros(4)):
        with pytest.raises(aps.CheckpointError, match="--checkpoint-dir"):
            await client.checkpoint()
    assert not list(tmp_path.glob("*/manifest.json"))


async def test_a_mangled_manifest_is_an_error_and_nothing_worse(serve, tmp_path):
    await save(tmp_path, 1)
    path, rng = tmp_path / "checkpoint-000001/manifest.json", random.Random(0)
    text, oddities = (
        path.read_bytes(),
        [None, -1, 0, 1, 2**40, 2**70, 1.5, "", "x", [], [[]], {}, True],
    )

    def mangle(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
            return rng.choice(oddities)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mangle(value[key])
        return value

    accepted = set()
    for _ in range(3000):
        noise = bytearray(text)
        noise[rng.randrange(len(text))] ^= 1 << rng.randrange(8)
        with pytest.raises(aps.CheckpointError):
            manifest.decode(bytes(noise), "it")
        # With its checksum mended, the damage reaches the parser itself.
        body = msgspec.json.encode(mangle(json.loads(text)["checkpoint"]))
        signed = {
            "format": 1,
            "checksum": xxhash.xxh3_64_hexdigest(body),
            "checkpoint": msgspec.Raw(body),
        }
        try:
            manifest.decode(mangled := msgspec.json.encode(signed), "it")
            accepted.add(mangled)
        except aps.CheckpointError:
            pass
    assert 10 < len(accepted) < 500
    for mangled in sorted(accepted):
        path.write_bytes(mangled)
        try:
            async with Job(1, checkpoint_dir=tmp_path, max_memory=2**20) as job:
                await job.store(readonly=True)
        except aps.ApsError as error:
            assert type(error) is not aps.ApsError, mangled  # which would stand for a crash


async def test_a_checkpoint_with_no_manifest_is_passed_over_aloud(serve, tmp_path, caplog):
    await save(tmp_path, 2)
    (tmp_path / "checkpoint-000002/manifest.json").unlink()
    assert await restored(serve, tmp_path) == 1
    assert "checkpoint-000002/manifest.json is missing" in caplog.text


async def test_runs_that_train_nothing_push_out_no_checkpoint(serve, tmp_path):
    await save(tmp_path, 3)
    ps = await (await serve(2, checkpoint_dir=tmp_path)).join(zeros(1000))
    for _ in range(3):
        await ps.checkpoint()
    assert sorted(int(path.name[-6:]) for path in tmp_path.glob("checkpoint-*")) == [1, 2, 6]


async def test_one_checkpoint_is_not_taken_for_an_empty_folder(serve, tmp_path):
    await save(tmp_path, 1)
    with pytest.raises(aps.CheckpointError, match="is one checkpoint"):
        await serve(checkpoint_dir=tmp_path / "checkpoint-000001")


async def test_a_restart_is_known_however_a_client_spells_the_servers(serve, tmp_path):
    lead, port = await serve(checkpoint_dir=tmp_path), free_port()
    async with Job(1, port=port, checkpoint_dir=tmp_path) as other:
        [ps] = await lead.crew(1, 1000, address=[lead.address, other.address], **ADD)
        ps.send_grad()
        await ps.checkpoint()
        await ps.stop()
    await serve(port=port, checkpoint_dir=tmp_path)
    assert (await lead.read(zeros(1000), address=[lead.address, f"localhost:{port}"]) == 1).all()


async def test_a_namesake_of_a_live_server_sends_no_job_back(serve, tmp_path):
    job, stranger = await serve(2, checkpoint_dir=tmp_path), await serve(checkpoint_dir=tmp_path)
    namesake, roles = job.servers[1].roles._settings.label, stranger.servers[0].roles
    roles._settings = dataclasses.replace(roles._settings, label=namesake)
    [ps] = await job.crew(1, 1000, **ADD)
    await ps.checkpoint()
    await ps.step()
    with pytest.raises(aps.MismatchError, match="this job's servers are"):
        await job.read(zeros(1000), address=[job.addresses[0], stranger.address])
    assert (await job.read(zeros(1000)) == 1).all()


async def test_a_client_that_can_never_join_says_so(serve, tmp_path):
    """One shard has gone back without the others, to a checkpoint that has since been pruned."""
    await save(tmp_path, 1)
    job = await serve(2, checkpoint_dir=tmp_path)
    [ps] = await job.crew(1, 1000, optimizer=aps.Add())
    for _ in range(4):
        ps.send_grad()
        await ps.checkpoint()
    await ps.stop()
    await eventually(lambda: not (tmp_path / "checkpoint-000001").exists())

    async def go_back_alone():
        primary = job.servers[1].roles.primary
        primary._reset(m.Reset(primary.job))

    await job.on_servers(go_back_alone())
    with pytest.raises(aps.UnavailableError, match=r"no longer fits.*aps stop --force") as refusal:
        await job.read(zeros(1000))
    assert refusal.value.server == job.addresses[1]
    await job.on_servers(job._running.aclose())
    assert (await (await serve(2, checkpoint_dir=tmp_path)).read(zeros(1000)) == 5).all()
