from collections.abc import Mapping
from typing import ClassVar

import jsonschema
import pytest
from pydantic import BaseModel, SecretStr

import compilespec
from compilespec import Settings, SpecError, SpecWarning, setting
from compilespec.core.text.text_file import TextFile
from support.faults import brief, refusal
from support.formats import holding


class Hub(Settings):
    token: SecretStr = setting(min_length=4)
    retries: int = 0


class App(Settings):
    bc_version = 2
    migrations: ClassVar = {
        1: lambda old: old.move("key", "hub.token").drop("password", "unused").move("pin", "pin", int)
    }

    hub: Hub
    headers: Mapping[str, SecretStr] = {}


def app_with(token):
    return App(hub=Hub(token=token), headers={"auth": token})


def test_a_secret_is_masked_wherever_settings_are_shown_and_still_tells_them_apart():
    one, other = app_with("hunter2"), app_with("hunter3")
    flagged = compilespec.load(None, cls=App, overrides=["hub.token=hunter2", "headers={auth: hunter2}"])
    assert flagged == one and flagged.hub.token.get_secret_value() == "hunter2"
    assert [each.path for each in compilespec.diff(one, other)] == ["hub.token", "headers.auth"]
    assert one.fingerprint() != other.fingerprint()
    assert "hunter" not in repr(
        [one, one.to_dynamic(), compilespec.show(flagged), compilespec.diff(one, other)]
    )
    assert {each.code for each in refusal(App.from_dynamic, one.to_dynamic())} == {"bad-value"}


def test_save_leaves_a_secret_out_and_says_so(tmp_path):
    with pytest.warns(SpecWarning) as caught:
        compilespec.save(app_with("hunter2"), tmp_path / "app.yaml")
    assert sorted(brief(each.message.diagnostic for each in caught)) == [
        ("secret-not-saved", "headers"),
        ("secret-not-saved", "hub.token"),
    ]
    data = TextFile.read(tmp_path / "app.yaml").parse()[0]
    assert data == {"bc_version": 2, "hub": {}}
    jsonschema.validate(data, App.json_schema())


@pytest.mark.parametrize(
    "text",
    [
        "hub: {token: hunter2, retries: x}",
        "hub: {tokn: hunter2}",
        "hub: {token: 77712345}",
        "hub: {token: [hunter2]}",
        "hub: hunter2",
        "hub: {token:hunter2}",
        "hub: {token: {hunter2}}",
        "hub:\n  token:hunter2",
        "hub: {token: *hunter2}",
        "hub: {token: !hunter2 x}",
        'hub: {token: "hunter2}',
        'hub: {token: "a\\"hunter2 b", retries: x}',
        "hub: {token: hunter2, token: hunter3}",
        "hub: {token: abcd, retries: x}  # was hunter2",
        "key: hunter2\nhub: {token: hunter3}",
        "{key: hunter2, password: hunter3, size: 1}",
        "{key: abcd, pin: hunter2}",
        b"hub: {token: hunter2\xff}",
    ],
)
def test_no_diagnostic_quotes_a_secret(write, text):
    with pytest.raises(SpecError) as caught:
        compilespec.load(write(text), cls=App)
    assert "hunter" not in str(caught.value) and "777" not in str(caught.value)


@pytest.mark.parametrize(
    "flag",
    [
        "hub.token=777",
        "hub.tokn=hunter2",
        "hunter2",
        "hub.token:hunter2==",
        "hub={token: *hunter2}",
        "hub=hunter2",
    ],
)
def test_no_diagnostic_quotes_a_secret_from_a_flag(flag):
    found = refusal(compilespec.load, None, cls=App, overrides=[flag])
    assert "hunter" not in str(SpecError(found)) and "777" not in str(SpecError(found))


def test_the_rest_of_the_line_is_still_quoted(write):
    [fault] = refusal(compilespec.load, write("hub: {token: hunter2, retries: many}"), cls=App)
    assert (fault.source_line, fault.message) == (
        "hub: {token: *******, retries: many}",
        "expected an integer, got 'many'",
    )


def test_a_pydantic_model_with_a_secret_is_one(write, tmp_path):
    class Login(BaseModel):
        password: SecretStr
        user: str = ""

    cls = holding(Login | None, None)
    assert "hunter" not in str(
        SpecError(refusal(compilespec.load, write("a: {password: hunter2, user: 3}"), cls=cls))
    )
    assert cls(a=Login(password="")).fingerprint() != cls(a=Login(password="b")).fingerprint()
    with pytest.warns(SpecWarning, match="secret-not-saved"):
        compilespec.save(cls(a=Login(password="")), tmp_path / "out.yaml")
