use std::time::Duration;

use super::*;

#[track_caller]
fn config(text: &str) -> Config {
    Config { file: None, ..read_in_memory(text.as_bytes()).unwrap() }
}

#[track_caller]
fn error(text: &str) -> String {
    read_in_memory(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn every_key_reaches_its_setting() {
    let text = r#"
        net: h, port: 1, Server_Name: n, client_advertise: "[::1]:2", pidfile: p
        max_payload: 3, max_control_line: 4, max_pending: 5KB, write_deadline: 6, max_conn: 7, max_subs: 8
        max_sub_tokens: 9, ping_interval: "1m30s", ping_max: 10, no_header_support: on, no_fast_producer_stall: yes
        debug: true, trace_headers: true, max_traced_msg_len: 11, logtime: false, logtime_utc: true, logfile: l
        CORELAY { Shards: 12, cpus: [4, 0-1], io: URING, spin: 50us }"#;
    let expected = Config {
        host: "h".into(),
        port: 1,
        server_name: Some("n".into()),
        client_advertise: Some(("::1".into(), Some(2))),
        pid_file: Some("p".into()),
        limits: Limits {
            max_payload: 3,
            max_control_line: 4,
            max_pending: 5120,
            write_deadline: Duration::from_secs(6),
            max_connections: 7,
            max_subscriptions: Some(8),
            max_subscription_tokens: Some(9),
            ping_interval: Duration::from_secs(90),
            ping_max: 10,
            no_header_support: true,
            no_fast_producer_stall: true,
            ..Limits::default()
        },
        jetstream: None,
        runtime: Runtime {
            shards: Some(12),
            cpus: Some(vec![4, 0, 1]),
            io: IoMode::Uring,
            spin: Some(Duration::from_micros(50)),
            ..Runtime::default()
        },
        logging: Logging {
            debug: true,
            trace: true,
            trace_headers: true,
            max_traced_msg_len: Some(11),
            logtime: false,
            logtime_utc: true,
            file: Some("l".into()),
            ..Logging::default()
        },
        ..Config::default()
    };
    assert_eq!(config(text), expected);
}

#[test]
fn zero_and_empty_mean_the_default_except_for_max_connections() {
    let text = "host: '', port: 0, server_name: '', client_advertise: '', pid_file: '', log_file: '', max_payload: 0
        max_control_line: 0, max_pending: 0, write_deadline: 0s, ping_interval: 0, ping_max: 0, max_subs: -1
        max_traced_msg_len: 0";
    assert_eq!(config(text), Config { host: "0.0.0.0".into(), ..Config::default() });
    assert_eq!(config("max_connections: 0").limits.max_connections, 0);
    assert_eq!(config("max_connections: -1").limits.max_connections, 0);
}

#[test]
fn listen_takes_a_port_or_a_host_and_port() {
    for (value, host, port) in [
        ("7", "0.0.0.0", 7),
        ("-1", "0.0.0.0", 0),
        ("':7'", "0.0.0.0", 7),
        ("localhost:-1", "localhost", 0),
        ("127.0.0.1:0", "127.0.0.1", 4222),
        ("'[::]:7'", "::", 7),
    ] {
        let config = config(&format!("listen: {value}"));
        assert_eq!((config.host.as_str(), config.port), (host, port), "{value}");
    }
}

#[test]
fn a_duration_needs_no_quotes_though_it_looks_like_a_size() {
    let tls = "cert_file: main, key_file: main";
    for text in [
        "ping_interval: TIME, write_deadline: TIME, lame_duck_duration: 9m, lame_duck_grace_period: TIME",
        "EVERY: TIME, ping_interval: $EVERY, corelay { spin: TIME }",
        "jetstream { sync: TIME, max_dedup_pending: TIME, limits { duplicate_window: TIME, batch { timeout: TIME } } }",
        "authorization { timeout: TIME, users: [{user: a, permissions { allow_responses { expires: TIME } } }] }",
        "accounts { A { exports: [{service: a, response_threshold: TIME}] } }, ocsp_cache { save_interval: TIME }",
        "websocket { port: 1, no_tls: true, handshake_timeout: TIME, ping_interval: TIME, authorization { timeout: TIME } }",
        &format!("tls {{ {tls}, timeout: TIME, handshake_first: TIME }}"),
        &format!("tls {{ {tls}, ocsp_peer {{ verify: true, ca_timeout: TIME, allowed_clockskew: TIME }} }}"),
    ] {
        assert_eq!(config(&text.replace("TIME", "3m")), config(&text.replace("TIME", "'180s'")), "{text}");
    }
    let responses = |time| {
        format!("authorization {{ users: [{{user: a, permissions {{ allow_responses {{ ttl: {time} }} }} }}] }}")
    };
    assert_eq!(config(&responses("-1m")), config(&responses("'-1s'")));
    assert_eq!(config("max_payload: 2m").limits.max_payload, 2_000_000);
}

#[test]
fn the_last_spelling_of_a_key_wins() {
    assert_eq!(config("port: x, PORT: 2, Port: 3").port, 3);
    assert_eq!(config("max_conn: 1, max_connections: 2, max_conn: 3").limits.max_connections, 3);
    assert_eq!(config("Corelay { shards: 2 }, corelay { io: epoll }").runtime.shards, None);
}

#[test]
fn a_bad_value_names_its_line_key_and_cause() {
    for (text, problem) in [
        ("max_payload: plenty", "max_payload: expected a whole number, found the string \"plenty\""),
        ("max_payload: '4MB'", "max_payload: expected a whole number without quotes"),
        ("max_payload: 2GB", "max_payload: 2147483648 is not between 1 and 2147483647"),
        ("max_payload: -1", "max_payload: -1 is negative"),
        ("max_pending: 1KB", "max_payload: 1048576 is more than max_pending, which is 1024"),
        ("max_sub_tokens: 0", "max_subscription_tokens: 0 is not between 1 and 255"),
        ("ping_max: 5g", "ping_max: 5000000000 is too large"),
        ("ping_interval: 2k", "ping_interval: \"2k\" is not a duration"),
        ("ping_interval: 2M", "ping_interval: \"2M\" is not a duration"),
        ("ping_interval: -2m", "ping_interval: \"-2m\" is negative"),
        ("write_deadline: 9223372036854775807", "write_deadline: 9223372036854775807s is not between"),
        ("port: 65536", "port: 65536 is not a port"),
        ("listen: localhost", "listen: expected host:port"),
        ("debug: 1", "debug: expected true or false, found the number 1"),
        ("server_name: 5", "server_name: expected a string, found the number 5; put it in quotes"),
        ("server_name: 'a b'", "server_name: \"a b\" cannot contain spaces"),
        ("corelay: 1", "corelay: expected a map"),
        ("corelay { spin: 200 }", "spin: expected a duration with a unit"),
        ("corelay { cpus: '0-2,1' }", "cpus: CPU 1 is listed twice"),
        ("corelay { cpus: 1024 }", "cpus: 1024 is not between 0 and 1023"),
        ("corelay { cpus: [] }", "cpus: the list is empty"),
    ] {
        let found = error(&format!("\n{text}"));
        assert!(found.starts_with(&format!("main:2: {problem}")) && found.lines().count() == 1, "{found}");
    }
}

#[test]
fn every_unknown_key_is_reported_but_a_used_variable_is_not() {
    let text = "USED: 1\nmax_paylod: $USED\nUNUSED: 2\nshards: 2\ncorelay {\nN: 1\nshard: $N\n}\ninclude a\0\ntsl: 1";
    let expected = [
        "main:2: unknown key \"max_paylod\"; did you mean \"max_payload\"?",
        "main:3: unknown key \"UNUSED\"",
        "main:4: unknown key \"shards\"; it belongs in a corelay { } block",
        "main:7: unknown key \"shard\"; did you mean \"shards\"?",
        "a:2: unknown key \"tsl\"; did you mean \"tls\"?",
    ];
    assert_eq!(error(text), expected.join("\n"));
    let many: String = (0..1005).map(|n| format!("k{n}: 1\n")).collect();
    assert!(error(&many).ends_with("main:1000: unknown key \"k999\"\nand 5 more problems"));
}

#[test]
fn settings_made_in_code_get_the_same_checks() {
    let mut config = Config { port: 0, ..Config::default() };
    assert_eq!(config.validate(), Ok(()));
    (config.limits.ping_interval, config.runtime.shards) = (Duration::ZERO, Some(257));
    let expected = "ping_interval: 0ns is not between 1ns and 315360000s\nshards: 257 is not between 1 and 256";
    assert_eq!(config.validate().unwrap_err().to_string(), expected);
}
