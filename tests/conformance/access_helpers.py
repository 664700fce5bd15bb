"""Vocabulary for cases on logins, permissions and accounts. Every password is "pw" unless a case says otherwise."""

from __future__ import annotations

from wire import Client, Msg

VIOLATION = b"-ERR 'Authorization Violation'"


def user(name: str, permissions: str | None = None) -> str:
    """An entry for a `users` list."""
    return f"{{user: {name}, password: pw" + ("}" if permissions is None else f", permissions: {{ {permissions} }} }}")


def users(extra: str = "", **permissions: str | None) -> str:
    """An `authorization` block with those users, and the user "free", who may do anything."""
    entries = "\n".join(user(name, body) for name, body in ({"free": None} | permissions).items())
    return f"authorization {{\n{extra}\nusers: [\n{entries}\n]\n}}\n"


def accounts(**bodies: str) -> str:
    """An `accounts` block. Account A has the user "a", and so on, unless its body lists users."""
    blocks = (
        f"{name} {{\n{body}\n}}" if "users:" in body else f"{name} {{\nusers: [{user(name.lower())}]\n{body}\n}}"
        for name, body in bodies.items()
    )
    return "accounts {\n" + "\n".join(blocks) + "\n}\n"


def imported(kind: str, account: str, subject: str, extra: str = "") -> str:
    """An entry for an `imports` list; `kind` is "stream" or "service"."""
    return f'{{{kind}: {{account: {account}, subject: "{subject}"}}\n{extra}\n}}'


def imports(*entries: str) -> str:
    return "imports: [\n" + "\n".join(entries) + "\n]\n"


def no_publish(*subjects: str) -> list[str]:
    """The errors for publishes that are not permitted."""
    return [f'Permissions Violation for Publish to "{subject}"' for subject in subjects]


def no_subscription(*targets: str) -> list[str]:
    """The errors for subscriptions that are not permitted. A target is "subject" or "subject queue"."""
    quoted = ('" using queue "'.join(target.split()) for target in targets)
    return [f'Permissions Violation for Subscription to "{text}"' for text in quoted]


def publish(client: Client, *subjects: str) -> None:
    """Publish an empty message on each subject, without flushing."""
    client.send("".join(f"PUB {subject} 0\r\n\r\n" for subject in subjects))


def subscribe(client: Client, *targets: str) -> None:
    """Subscribe without flushing. A target is "subject" or "subject queue"; its sid is the same, with "/" for " "."""
    client.send("".join(f"SUB {target} {target.replace(' ', '/')}\r\n" for target in targets))


def subjects(messages: list[Msg]) -> list[str]:
    return [msg.subject for msg in messages]


def no_responders(reply: Msg) -> bool:
    return reply.status == (503, "")
