"""A daemon that is reached over TLS."""

import asyncio
import json
import os
import subprocess
from datetime import date, timedelta

import pytest

import cavvy
from cavvy import sandbox
from world import KEY, call, eventually, held, shell, text


def listen(world, table="", more="", model=None):
    """Starts the daemon with a listener, and returns the keywords that lead there."""
    urls = [model.url] if model else []
    host = f'[host]\nworkdirs = ["{world.workdir}"]\nbase_urls = {json.dumps(urls)}'
    world.configure(f'[remote]\nlisten = "127.0.0.1:0"\n{table}\n{more}\n{host}\n')
    authority = json.loads(world.cli("token", "ca", "--json"))
    (world.root / "ca.pem").write_text(authority["pem"])
    return {"server": authority["server"], "ca_cert": world.root / "ca.pem"}


def token(world, *arguments):
    return json.loads(world.cli("token", "create", "--json", *arguments))["token"]


def test_a_server_runs_turns_and_gets_only_what_the_call_names(own_world):
    world = own_world
    line = "echo [$NAMED,$RUSTUP_TOOLCHAIN]"
    model = world.model(shell(line), call("here"), text("ok"), repeat=True)
    where = listen(
        world,
        more=f'[providers.local]\nbase_url = "{model.url}"\napi_key_env = "GATEWAY_KEY"\n'
        '[profiles.p]\nenv = ["GATEWAY_KEY"]',
    )
    os.environ.update(
        CAVVY_SERVER=where["server"],
        CAVVY_CA_CERT=str(where["ca_cert"]),
        CAVVY_TOKEN=token(world, "full"),
        GATEWAY_KEY="kept-here",
        NAMED="named",
        RUSTUP_TOOLCHAIN="beta",
    )
    for options, reason in [
        ({}, "MISSING_KEY"),
        ({"api_base": model.url}, "MISSING_KEY"),
        ({"model": "local/gpt-5.5"}, "MISSING_KEY"),
        ({"model": "local/gpt-5.5", "api_key": KEY, "profiles": ["p"]}, "MISSING_VARIABLE"),
    ]:
        with pytest.raises(cavvy.InvalidRequest) as raised:
            world.agent(**options)
        assert raised.value.reason == reason
    assert model.requests() == []

    result = world.agent(
        sandbox=sandbox.remote(world.workdir, env=["NAMED"]),
        model="local/gpt-5.5",
        api_key="explicit",
        tools=[cavvy.Tool(lambda: "ran at the caller", name="here")],
    )
    assert result.text == "ok"
    assert model.heard("[named,]")
    assert model.heard("ran at the caller")
    assert model.requests()[0]["headers"]["authorization"] == "Bearer explicit"


def test_only_a_valid_token_and_a_trusted_server_serve(own_world):
    world = own_world
    model = world.model(held(text("never")))
    where = listen(world, model=model)
    full, view = token(world, "full"), token(world, "view", "--view")
    (world.root / "token").write_text(f"{view}\n")
    os.environ["CAVVY_TOKEN_FILE"] = str(world.root / "token")
    assert cavvy.sessions(**where) == []
    del os.environ["CAVVY_TOKEN_FILE"]
    options = {"api_key": KEY, "api_base": model.url, **where}
    for wrong in [None, full[:-1], view]:
        with pytest.raises(cavvy.AccessDenied):
            world.agent(token=wrong, **options)
    with pytest.raises(cavvy.Disconnected, match=r"(?i)certificate"):
        cavvy.sessions(server=where["server"], token=full)

    stream = world.agent(token=full, stream=True, **options)
    eventually(model.requests)
    world.cli("token", "revoke", "full")
    with pytest.raises(cavvy.AccessDenied):
        list(stream)


def test_a_viewers_answer_raises_and_leaves_the_ask_open(own_world):
    world = own_world
    model = world.model(shell("touch made"), text("ok"))
    where = listen(world, model=model)
    full = {**where, "token": token(world, "full")}
    stream = world.agent(
        permissions="ask", on_ask="wait", stream=True, api_key=KEY, api_base=model.url, **full
    )
    viewer = {**where, "token": token(world, "view", "--view")}
    [seen] = eventually(lambda: cavvy.approvals(**viewer))
    for answer in [seen.allow, seen.deny, lambda: asyncio.run(seen.aallow())]:
        with pytest.raises(cavvy.AccessDenied):
            answer()
    assert not seen.answered
    cavvy.approvals(**full)[0].allow()
    assert (list(stream)[-1].stop_reason, os.listdir(world.workdir)) == ("done", ["made"])


def test_an_admin_manages_tokens_and_each_token_has_its_own_sessions(own_world):
    world = own_world
    model = world.model(text("ok"))
    where = listen(world, model=model)
    admin = {**where, "token": cavvy.create_token("boss", role="admin")}
    first = cavvy.create_token("first", expires=timedelta(days=1), **admin)
    second = cavvy.create_token("second", **admin)
    listed = [(it.name, it.role, it.expires is None) for it in cavvy.tokens(**admin)]
    assert listed == [("boss", "admin", True), ("first", "full", False), ("second", "full", True)]
    with pytest.raises(cavvy.AccessDenied):
        cavvy.create_token("third", token=first, **where)
    with pytest.raises(cavvy.InvalidRequest, match="role="):
        cavvy.create_token("third", role="root", **admin)

    world.agent(token=first, api_key=KEY, api_base=model.url, **where)
    assert cavvy.sessions(token=second, **where) == []
    renewed = cavvy.renew_token("first", **admin)
    assert [it.creator for it in cavvy.sessions(token=renewed, **where)] == ["token:first"]
    cavvy.revoke_token("first", **admin)
    with pytest.raises(cavvy.AccessDenied):
        cavvy.sessions(token=renewed, **where)


def test_a_token_has_a_budget_and_sees_its_usage(own_world):
    world = own_world
    model = world.model(text("ok"))
    where = listen(world, model=model)
    secret = cavvy.create_token("ci", daily_budget=1e-6)
    run = {"api_key": KEY, "api_base": model.url, **where}
    cost = pytest.approx(world.agent(token=secret, **run).cost)
    secret = cavvy.renew_token("ci")
    with pytest.raises(cavvy.BudgetSpent, match="token:ci"):
        world.agent(token=secret, **run)

    report = asyncio.run(cavvy.ausage("user", since=timedelta(hours=1), token=secret, **where))
    assert [(it.key, it.cost, it.turns) for it in report.rows] == [("token:ci", cost, 1)]
    assert [(it.holder, it.limit, it.spent) for it in report.budgets] == [("token:ci", 1e-6, cost)]
    assert cavvy.usage(since=date(2999, 1, 1)).rows == []
    for wrong in [{"by": "week"}, {"since": "7d"}]:
        with pytest.raises(cavvy.InvalidRequest):
            cavvy.usage(**wrong)
    with pytest.raises(cavvy.InvalidRequest, match="0 or more"):
        cavvy.renew_token("ci", daily_budget=float("nan"))
    assert cavvy.tokens()[0].daily_budget == 1e-6
    cavvy.set_token_budget("ci", None)
    assert cavvy.tokens()[0].daily_budget is None


def test_a_client_certificate_serves_in_place_of_a_token(own_world):
    world, folder = own_world, own_world.folder()
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, more in [("ca", ""), ("client", signed)]:
        command = f"{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        subprocess.run(command.split(), cwd=folder, capture_output=True, check=True)
    where = listen(world, f'client_ca = "{folder}/ca.pem"')
    identity = {"client_cert": folder / "client.pem", "client_key": folder / "client.key"}
    assert cavvy.sessions(**where, **identity) == []
    with pytest.raises(cavvy.AccessDenied):
        cavvy.sessions(**where)
    with pytest.raises(cavvy.InvalidRequest, match="together"):
        cavvy.sessions(client_cert=folder / "client.pem", **where)
