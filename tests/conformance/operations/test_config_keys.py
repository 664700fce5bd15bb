"""Which files are valid: every block, alias and form of value, and the mistakes that each block can hold."""

import os
import re
import subprocess

import pytest

from wire import HOST

USER_KEY = "UDXU4RCSJNZOIQHZNWXHXORDPRTGNJAHAHFRGZNEEJCPQTT2M7NLCNF4"
ACCOUNT_KEY = "ADMHMDX2LEUJRZQHGVSVRWZEJ2CPNHYO6TB4ZCZ37LXAX5SYNEW252GF"
PIN = "aB" * 32


def user(fields):
    return f"authorization {{ users: [{{ user: a, password: p, {fields} }}] }}"


def permissions(fields):
    return user(f"permissions {{ {fields} }}")


def account(fields):
    return f"accounts {{ A {{ {fields} }} }}"


def sharing(export, *imports):
    """A exports, B imports, and C stands by."""
    entries = ", ".join(f"{{ {entry} }}" for entry in imports)
    return f"accounts {{ A {{ exports: [{{ {export} }}] }}, B {{ imports: [{entries}] }}, C {{}} }}"


def stream(subject, rest=""):
    return f'stream: {{ account: A, subject: "{subject}" }}, {rest}'


def service(subject, rest=""):
    return f'service: {{ account: A, subject: "{subject}" }}, {rest}'


def mapping(source, destination):
    return f'mappings {{ "{source}": "{destination}" }}'


def tls(fields):
    return f"tls {{ PAIR, {fields} }}"


def web(fields):
    return f'websocket {{ listen: "{HOST}:-1", no_tls: true, {fields} }}'


def mutual(flow):
    side = '{0} {{ exports: [{{ {2}: "x.*" }}], imports: [{{ {2}: {{ account: {1}, subject: "x.*" }} }}] }}'
    return f"accounts {{ {side.format('A', 'B', flow)}, {side.format('B', 'A', flow)} }}"


VALID = [
    'server_tags: [a, "B:c"], server_metadata { a: b }, ports_file_dir: "/none", max_closed_clients: 5',
    "server_tags: one, write_timeout: retry, disable_sublist_cache: true, proxy_protocol: true, no_sys_acc: true",
    'lame_duck_duration: "30s", lame_duck_grace_period: "0s"',
    'logfile_size_limit: 1MB, log_max_num: 3, syslog: false, remote_syslog: "udp://127.0.0.1:514", trace_verbose: true',
    'http: "localhost:8222", http_base_path: "nats/"',
    "monitor_port: -1",
    "https: 8222, " + tls(""),
    "prof_port: 0, prof_block_rate: 1, connect_error_reports: 2, reconnect_error_reports: 3, feature_flags { a: true }",
    'default_js_domain { "$G": hub }',
    'jetstream { domain: hub, unique_tag: "az:", extension_hint: no_extend, max_concurrent_io: 4 }',
    'jetstream { limits { batch { max_msgs: 1, max_inflight_total: 2, max_inflight_per_stream: 3, timeout: "1s" } } }',
    "authorization {}",
    "Authorization { Username: a, Pass: $2a$04$abcdefghijklmnopqrstuv, timeout: 0.5 }",
    'authorization { token: t, timeout: "3s", proxy_required: true }',
    f"authorization {{ users: [{{ nkey: {USER_KEY} }}, {{ user: 'CN=a' }}] }}, no_auth_user: {USER_KEY}",
    "authorization { P: { pub: a }, default_permission: $P, users: [{ user: a, authorization: $P }] }",
    f"proxies {{ trusted: [{{ key: {USER_KEY} }}, {{ public_key: {ACCOUNT_KEY} }}] }}",
    user("clients: websocket, proxy_required: false"),
    user("allowed_connection_types: [STANDARD, mqtt_ws, In_Process]"),
    permissions('import: [a, "b.>"], export: { allow: "a.* q.>", deny: [b] }'),
    permissions("publish: {}, subscribe: [], allow_responses: false"),
    permissions('publish_allow_responses { max_responses: -1, ttl: "-1s" }'),
    "accounts: [A, B], system: B",
    'accounts { "$SYS" { users: [{ user: a, password: p }] } }',
    "accounts { SHARED: { jetstream: enabled }, A: $SHARED }",
    account(f"nkey: {ACCOUNT_KEY}, limits {{ max_conn: 0, max_subs: -1, max_pay: 1KB, max_leafs: 1 }}"),
    account("jetstream { mem: 1GB, disk: -1, streams: 0, consumers: 3, max_bytes: true, cluster_traffic: owner }"),
    account("jetstream { mem_max_stream_bytes: 1MB, disk_max_stream_bytes: 2MB, max_ack_pending: 7 }"),
    account("jetstream: Disabled, trace_dest: traces, maps { a: b }"),
    account('msg_trace { dest: traces, sampling: "50%" }'),
    sharing('service: "a.*", response: Chunk, threshold: "1s", allow_trace: true', service("a.b", "share: true")),
    sharing("service: a, latency { subject: l, sampling: headers }", service("a", 'to: "b.*"')),
    sharing("service: a, latency: l, accounts: [B, C]", service("a"), service("a", "to: b")),
    sharing('service: "a.*.*"', service("a.*.*", 'to: "b.$2.{{wildcard(1)}}"')),
    sharing('stream: "a.*.>", account_token_position: 2', stream("a.B.>", 'prefix: "p.q.", allow_trace: true')),
    sharing('stream: ">"', stream("a.*", 'to: "b.*"'), stream("c", "to: d")),
    "accounts { A { exports: [{ service: a }], imports: [{ service: { account: A, subject: a }, to: b }] } }",
    "accounts { A { exports: [{ service: a }], imports: [{ service: { account: A, subject: a } }] } }",
    mapping("a.*.*", "b.{{ Partition(3, 2, 1) }}.{{splitFromleft(1,2)}}.{{split(2,-)}}.{{random(3)}}.$1"),
    mapping("a", "b.{{partition(3)}}.$x"),
    mapping("a.*.>", "b.>"),
    "mappings { a: [{ dest: b, weight: 40% }, { destination: c, weight: 60 }, { dest: d, weight: 9, cluster: x }] }",
    "mappings { a: { dest: a, weight: '50' } }",
    tls('verify_and_map: true, timeout: "1s", connection_rate_limit: 9, min_version: "1.3", insecure: true'),
    tls(f'pinned_certs: ["{PIN}"], first: auto_fallback, verify_cert_and_check_known_urls: false'),
    tls('immediate: "300ms", curve_preferences: [X25519, CurveP256]'),
    tls("cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_RSA_WITH_RC4_128_SHA], ALLOW"),
    tls('ocsp_peer { verify: true, ca_timeout: "1s", allowed_clockskew: -1, warn_only: true }'),
    tls("cert_match_by: Subject, cert_match: a, cert_match_skip_invalid: true, ca_certs_match: [a]"),
    "tls { certs: [{ PAIR }, { PAIR }] }, allow_non_tls: true",
    'ocsp { mode: Never, url: "http://127.0.0.1:1" }, ocsp_cache { type: none, save_interval: 0.5 }',
    "ocsp: false, ocsp_cache: false",
    web('origin: "https://a.example:8443/", same_origin: true, compress: true, handshake_timeout: 2, advertise: h'),
    web('authentication { user: a, pass: p, timeout: 1 }, user_cookie: u, ping_interval: "5s", headers { X-A: b }'),
    "ws { port: 8080, " + tls("") + " }",
    "websocket {}",
]

# Each has the word that the message must hold, besides the line.
INVALID = [
    ("duration", 'lame_duck_duration: "29s"'),
    ("", "lame_duck_duration: 60"),
    ("grace", 'lame_duck_grace_period: "-1s"'),
    ("write_timeout", "write_timeout: never"),
    ("tags", "server_tags: [true]"),
    ("", "server_metadata { a: 1 }"),
    ("", "http: localhost"),
    ("flag", "feature_flags { a: 1 }"),
    ("max_concurrent_io", "jetstream { max_concurrent_io: 3 }"),
    ("meta_compact", "jetstream { meta_compact: -1 }"),
    ("max_size", "jetstream { limits { batch { max_size: 1 } } }"),
    ("token", "authorization { token: t, password: p }"),
    ("users", "authorization { token: t, users: [] }"),
    ("users", "authorization { users { user: a } }"),
    ("user", "authorization { users: [{ password: p }] }"),
    ("", "authorization { user: a, password: 1234 }"),
    ("nkey", f"authorization {{ users: [{{ nkey: {ACCOUNT_KEY} }}] }}"),
    ("key", "proxies { trusted: [{ key: nothing }] }"),
    ("key", user(f"nkey: {USER_KEY}")),
    ("connection", user("allowed_connection_types: [carrier_pigeon]")),
    ("a..b", permissions('publish { allow: "a..b" }')),
    ("a q", permissions('publish { deny: "a q" }')),
    ("a q r", permissions('subscribe { allow: "a q r" }')),
    ("permit", permissions("publish { permit: a }")),
    ("expires", permissions("allow_responses { expires: 5 }")),
    ("", permissions("allow_responses: 1")),
    ("$G", 'accounts { "$G" {} }'),
    ("A", "accounts: [A, A]"),
    ("accounts", "accounts { A: 1 }"),
    ("nkey", account(f"nkey: {USER_KEY}")),
    ("max_users", account("limits { max_users: 1 }")),
    ("max_streams", account("jetstream { max_streams: many }")),
    ("cluster_traffic", account("jetstream { cluster_traffic: mine }")),
    ("t.*", account('msg_trace: "t.*"')),
    ("sampling", account("msg_trace { dest: t, sampling: 0 }")),
    ("service", sharing("stream: a, service: b")),
    ("service", sharing("stream: a, response_type: stream")),
    ("many", sharing("service: a, response_type: many")),
    ("Z", sharing("stream: a, accounts: [Z]")),
    ("a.b", sharing('stream: "a.b", account_token_position: 2')),
    ("latency", sharing('service: "a.*", latency: "a.b"')),
    ("latency", sharing("service: a, response: stream, latency: l")),
    ("subject", sharing("service: a, latency { sampling: 5 }")),
    ("import", sharing("stream: a, accounts: [C]", stream("a"))),
    ("import", sharing("stream: a", service("a"))),
    ("import", sharing('stream: "a.*"', stream("a.>"))),
    ("import", sharing('stream: "a.*", account_token_position: 2', stream("a.C"))),
    ("import", sharing('stream: "a.*", account_token_position: 2', stream("a.*"))),
    ("import", sharing('stream: "a.*" }, { stream: "a.b", accounts: [C]', stream("a.b"))),
    ("import", sharing("stream: a }, { stream: a, accounts: [C]", stream("a"))),
    ("import", sharing("stream: a", stream("a"), stream("a", "prefix: p"))),
    ("import", sharing('service: "*"', service("a", "to: c"), service("b", "to: c"))),
    ("prefix", sharing("stream: a", stream("a", 'prefix: "*"'))),
    ("import", sharing('stream: "a.*.*"', stream("a.*.*", 'to: "b.$1"'))),
    ("import", sharing('service: "a.*"', service("a.*", 'to: "b.{{left(1,1)}}"'))),
    ("allow_trace", sharing("service: a", service("a", "allow_trace: true"))),
    ("subject", sharing("stream: a", "stream: { account: A }")),
    ("Z", sharing("stream: a", "stream: { account: Z, subject: a }")),
    ("cycle", mutual("service")),
    ("cycle", mutual("stream")),
    ("a..b", mapping("a..b", "c")),
    ("b.*", mapping("a.*", "b.*")),
    ("b.$2", mapping("a.*", "b.$2")),
    ("b.$1", mapping("a", "b.$1")),
    ("a.>", mapping("a.>", "b")),
    ("b c", mapping("a", "b c")),
    ("function", mapping("a.*", "b.{{WILDCARD(1)}}")),
    ("argument", mapping("a.*", "b.{{left(1)}}")),
    ("weight", "mappings { a: [{ dest: b }] }"),
    ("weight", "mappings { a: [{ dest: b, weight: 101% }] }"),
    ("100", "mappings { a: [{ dest: b, weight: 60 }, { dest: c, weight: 41 }] }"),
    ("b", "mappings { a: [{ dest: b, weight: 1 }, { dest: b, weight: 2 }] }"),
    ("", "tls: true"),
    ("key_file", "tls { CERT }"),
    ("missing.pem", tls("ca_file: missing.pem")),
    ("certs", tls("certs: [{ PAIR }]")),
    ("verify_cert", tls("verify_cert_and_check_known_urls: true")),
    ("store", tls("cert_store: WindowsLocalMachine")),
    ("version", tls('min_version: "1.1"')),
    ("min_version", tls("min_version: 1.3")),
    ("cipher_suites", tls("cipher_suites: []")),
    ("TLS_NONE", tls("cipher_suites: [TLS_NONE]")),
    ("allow_insecure", tls("cipher_suites: [TLS_RSA_WITH_AES_128_CBC_SHA]")),
    ("P128", tls("curve_preferences: [P128]")),
    ("pinned_certs", tls('pinned_certs: ["abc"]')),
    ("handshake_first", tls("handshake_first: soon")),
    ("trust", tls("ocsp_peer { trust: true }")),
    ("mode", "ocsp { mode: often }"),
    ("remote", "ocsp_cache { type: remote }"),
    ("websocket", "websocket: 8080"),
    ("users", web("authorization { users: [] }")),
]

# nats-server finds these only when it starts.
UNSTARTABLE = [
    'lame_duck_duration: "30s", lame_duck_grace_period: "30s"',
    "no_auth_user: nobody",
    "no_auth_user: b, " + user(""),
    "system_account: nobody",
    'system_account: "$SYS"',
    "system_account: A, jetstream { store_dir: STORE }, " + account("jetstream: enabled"),
    'jetstream { store_dir: STORE, domain: "a.b" }',
    "proxies { trusted: [{}] }",
    "https_port: -1",
    "http_port: -1, https_port: -1, " + tls(""),
    f'websocket {{ listen: "{HOST}:-1" }}',
    web('allowed_origins: ["example.com"]'),
    web("headers { Sec-WebSocket-Protocol: a }"),
    web("headers { upgrade: a }"),
    web("jwt_cookie: jwt"),
    web("no_auth_user: nobody"),
    web("authorization { token: t }") + ", " + user(""),
]


@pytest.fixture
def filled(ca, tmp_path):
    """`filled(config)` puts the paths of this test's files in place of the words in capitals."""
    cert, key = ca.issue("server")
    words = {
        "PAIR": f'cert_file: "{cert}", key_file: "{key}"',
        "CERT": f'cert_file: "{cert}"',
        "ALLOW": "allow_insecure_cipher_suites: true",
        "STORE": f'"{tmp_path}"',
    }
    return lambda config: re.sub(r"\b(PAIR|CERT|ALLOW|STORE)\b", lambda match: words[match[0]], config)


def test_every_block_alias_and_form_of_value_is_valid(check, filled):
    results = [(config, *check(filled(config))) for config in VALID]
    assert [(config, output) for config, status, output in results if status != 0] == []


def test_a_mistake_in_any_block_fails_the_check_and_names_its_line(check, filled):
    def is_named(word, config):
        status, output = check(f"\n{filled(config)}\n")
        _, line, cause = output.partition("checked.conf:2:")
        return status == 1 and line and word.lower() in cause.lower()

    assert [config for word, config in INVALID if not is_named(word, config)] == []


def test_settings_that_cannot_work_together_stop_start_up(filled, tmp_path):
    path = tmp_path / "server.conf"
    for config in UNSTARTABLE:
        path.write_text(filled(config))
        command = [os.environ["SERVER_BIN"], "-a", HOST, "-p", "-1", "-c", str(path)]
        assert subprocess.run(command, capture_output=True, timeout=10, check=False).returncode == 1, config
