//! What the keys become. The conformance suite holds the files that are merely valid or not.

use std::time::Duration;

use crate::config::*;

#[track_caller]
fn config(text: &str) -> Config {
    read_in_memory(text.as_bytes()).unwrap()
}

#[track_caller]
fn error(text: &str) -> String {
    read_in_memory(text.as_bytes()).unwrap_err().to_string()
}

fn texts(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}

#[test]
fn the_keys_of_a_running_server_reach_their_settings() {
    let found = config(
        r#"server_tags: [" A ", b, a, ""], server_metadata { K: v }, ports_file_dir: p, write_timeout: retry
        lame_duck_duration: "1m", lame_duck_grace_period: "2s", trace_verbose: true
        log_size_limit: 1KB, log_max_num: 3, syslog: on, remote_syslog: "TCP://[::1]:514/"
        http: "[::1]:-1", http_base_path: "a/../b//c/", max_closed_clients: 4, proxy_protocol: true
        corelay { log_format: JSON, unix_socket: s }"#,
    );
    let logging = Logging {
        trace: true,
        trace_verbose: true,
        file_bytes_max: Some(1024),
        files_max: Some(3),
        syslog: true,
        remote_syslog: Some(RemoteSyslog::Tcp("[::1]:514".into())),
        format: LogFormat::Json,
        ..Logging::default()
    };
    let (host, base_path) = (Some("::1".into()), "/b/c".into());
    let monitoring =
        Monitoring { host, port: Some(0), is_secure: false, base_path, max_closed_clients: 4, ..Monitoring::default() };
    let expected = Config {
        server_tags: texts(&["a", "b"]),
        server_metadata: [("K".into(), "v".into())].into(),
        ports_file_dir: Some("p".into()),
        lame_duck_duration: Duration::from_secs(60),
        lame_duck_grace_period: Duration::from_secs(2),
        limits: Limits { write_timeout: WriteTimeout::Retry, ..Limits::default() },
        logging,
        listeners: Listeners {
            monitoring,
            proxy_protocol: true,
            unix_socket: Some("s".into()),
            ..Listeners::default()
        },
        host: "0.0.0.0".into(),
        file: found.file.clone(),
        ..Config::default()
    };
    assert_eq!(found, expected);
}

#[test]
fn the_digest_is_the_one_that_nats_server_gives() {
    let text = r#"b: "<a&>\t\"é", server_metadata { z: $b, A: x }, server_tags: [a, b], max_payload: 1KB, debug: yes
        authorization { timeout: 0.5 } # a comment"#;
    let digest = "sha256:02b1d5f6b667dbd93456b9da6ea1dc24cf49f8dbae54a415c4eaf580f0627ea8";
    assert_eq!(config(text).file, Some(ConfigFile { path: "main".into(), digest: digest.into() }));
}

#[test]
fn default_permissions_bind_only_the_users_of_their_own_block_who_have_none() {
    let access = config(
        r#"authorization { permissions { pub: a }, users: [{ user: a }, { user: b, permissions {} }], timeout: 3 }
        accounts {
            A { users: [{ user: c, password: p, clients: [websocket, Standard] }] }
            B { users: [{ user: d }], default_permissions { sub { allow: " b  q.* ", deny: c }, allow_responses: true } }
        }"#,
    )
    .access;
    let publish = SubjectRules { allow: Some(texts(&["a"])), deny: Vec::new() };
    let subscribe = SubjectRules { allow: Some(texts(&["b q.*"])), deny: texts(&["c"]) };
    let responses = Some(ResponseAllowance { messages_max: Some(1), expires_after: seconds(120) });
    let expected = [
        ("$G", Some(Permissions { publish, ..Permissions::default() })),
        ("$G", Some(Permissions::default())),
        ("A", None),
        ("B", Some(Permissions { subscribe, responses, ..Permissions::default() })),
    ];
    assert_eq!(Vec::from_iter(access.users.iter().map(|user| (&*user.account, user.permissions.clone()))), expected);
    assert_eq!(access.users[2].credential, Credential::Password(Secret("p".into())));
    assert_eq!(access.users[2].connection_types, ["STANDARD", "WEBSOCKET"]);
    assert_eq!((access.login.timeout, access.has_authorization_block), (seconds(3), true));
}

#[test]
fn in_an_allowance_zero_is_the_default_and_less_is_no_limit() {
    for (fields, messages_max, expires_after) in [
        ("max: 0, ttl: 0s", Some(1), seconds(120)),
        ("max: -1, ttl: -1s", None, None),
        ("max: 5, ttl: 5s", Some(5), seconds(5)),
    ] {
        let text =
            format!("authorization {{ users: [{{ user: a, permissions {{ allow_responses {{ {fields} }} }} }}] }}");
        let responses = config(&text).access.users[0].permissions.as_ref().unwrap().responses;
        assert_eq!(responses, Some(ResponseAllowance { messages_max, expires_after }), "{fields}");
    }
}

#[test]
fn the_system_account_is_the_named_one_or_else_the_default() {
    for (text, accounts, system) in [
        ("accounts: [A]", "$G A $SYS", Some("$SYS")),
        ("accounts: [A], system_account: A, no_system_account: true", "$G A", Some("A")),
        ("accounts: [A], no_system_account: true", "$G A", None),
        ("accounts: ['$SYS', A], no_system_account: true", "$G $SYS A", Some("$SYS")),
        ("jetstream: enabled, no_system_account: true", "$G $SYS", Some("$SYS")),
    ] {
        let access = config(text).access;
        let names = Vec::from_iter(access.accounts.iter().map(|account| &*account.name)).join(" ");
        assert_eq!((&*names, access.system_account.as_deref()), (accounts, system), "{text}");
    }
}

#[test]
fn an_accounts_limits_read_zero_as_nats_server_does() {
    let text = "accounts { A { limits { max_conn: 0, max_subs: -1, max_pay: 9 }, jetstream { mem: 0, disk: -1, streams: 0 } } }";
    let account = config(text).access.accounts.remove(1);
    assert_eq!(
        account.limits,
        AccountLimits { max_connections: Some(0), max_subscriptions: None, max_payload: Some(9), max_leafnodes: None }
    );
    assert_eq!(account.jetstream, Some(AccountJetStream { max_memory: Some(0), ..AccountJetStream::default() }));
}

#[test]
fn a_stream_is_renamed_on_its_way_in_and_a_request_on_its_way_out() {
    for (kind, subject, rest, local, leaves, arrives) in [
        ("stream", "a.>", "prefix: p.", "p.a.>", "a.1.2", "p.a.1.2"),
        ("stream", "a", "prefix: p", "p.a", "a", "p.a"),
        ("stream", "a.*.*", "to: 'b.$2.$1'", "b.*.*", "a.1.2", "b.2.1"),
        ("service", "a", "to: 'b.*'", "b.*", "b.1", "a"),
        ("service", "a.*.>", "to: 'b.c.*.>'", "b.c.*.>", "b.c.1.2", "a.1.2"),
    ] {
        let text = format!(
            "accounts {{ A {{ exports: [{{ {kind}: '>' }}] }}
            B {{ imports: [{{ {kind} {{ account: A, subject: '{subject}' }}, {rest} }}] }} }}"
        );
        let import = config(&text).access.accounts.remove(2).imports.remove(0);
        let mut renamed = Vec::new();
        import.rename.unwrap().apply(leaves.as_bytes(), &mut fastrand::Rng::with_seed(0), &mut renamed);
        assert_eq!((&*import.local_subject, &*renamed), (local, arrives.as_bytes()), "{kind} {subject}");
    }
}

#[test]
fn a_cycle_is_followed_through_renames_and_chains_of_any_length() {
    let ring = |count: usize, last: &str| {
        let account = |n: usize| {
            let (next, remote) = if n + 1 == count { (0, last.to_owned()) } else { (n + 1, format!("s{}", n + 1)) };
            let import = format!("service {{ account: A{next}, subject: {remote} }}, to: s{n}");
            format!("A{n} {{ exports: [{{ service: '*' }}], imports: [{{ {import} }}] }}\n")
        };
        format!("accounts {{ {} }}", (0..count).map(account).collect::<String>())
    };
    assert!(
        error(&ring(3, "s0"))
            .starts_with("main:3: imports: service \"s0\" of account \"A0\": the imports form a cycle")
    );
    assert!(error(&ring(5000, "s0")).ends_with("cycle"));
    assert_eq!(config(&ring(3, "end")).access.accounts[3].imports.len(), 1);
}

#[test]
fn an_export_with_a_token_position_still_keeps_to_its_accounts() {
    let text = "accounts { A { exports: [{ stream: '*', account_token_position: 1, accounts: [A] }] }
        B { imports: [{ stream { account: A, subject: B } }] } }";
    assert!(error(text).ends_with("its export is not open to this account"));
}

#[test]
fn a_mapping_keeps_the_destinations_that_are_for_no_cluster() {
    let text = "mappings { a: [{ dest: b, weight: 70% }, { dest: c, weight: 80, cluster: x }], z: y }";
    let mappings = config(text).access.accounts.remove(0).mappings;
    let destinations = mappings.iter().flat_map(|mapping| &mapping.destinations);
    assert_eq!(Vec::from_iter(destinations.map(|to| (&*to.subject, to.weight_percent))), [("b", 70), ("y", 100)]);
}

#[test]
fn tls_and_websocket_keys_reach_their_settings() {
    let listeners = config(&format!(
        r#"tls {{ certs: [{{ cert_file: a, key_file: b }}], verify_and_map: true, verify: false, first: auto, timeout: 0
            pinned_certs: [{}], min_version: "1.3", ocsp_peer {{ verify: true, ca_timeout: 7, allowed_clockskew: -1 }} }}
        ocsp: false, ocsp_cache {{ preserve_revoked: true }}
        ws {{ port: -1, no_tls: true, origins: ["HTTPS://A.b/x", "http://[::1]:8"], authorization {{ token: t }} }}"#,
        "aB".repeat(32)
    ))
    .listeners;
    let tls = Tls {
        certificates: vec![("a".into(), "b".into())],
        verify: true,
        verify_and_map: true,
        handshake_first: HandshakeFirst::Within(Duration::from_millis(50)),
        pinned_certs: vec![[0xab; 32]],
        min_version: TlsVersion::V1_3,
        ocsp_peer: Some(OcspPeer { ca_timeout: Duration::from_secs(7), ..OcspPeer::default() }),
        ..Tls::default()
    };
    assert_eq!(listeners.tls, Some(tls));
    assert_eq!((listeners.ocsp.mode, listeners.ocsp_cache.preserve_revoked), (OcspMode::Never, true));
    let origin = |is_https, host: &str, port| WebOrigin { is_https, host: host.into(), port };
    let websocket = WebSocket {
        host: "0.0.0.0".into(),
        no_tls: true,
        allowed_origins: vec![origin(true, "a.b", 443), origin(false, "::1", 8)],
        login: Login { token: Some(Secret("t".into())), ..Login::default() },
        ..WebSocket::default()
    };
    assert_eq!(listeners.websocket, Some(websocket));
    assert!(error("ws { headers { a: \"b\\r\\nc: d\" } }").contains("control characters"));
}

#[test]
fn settings_without_effect_share_one_warning() {
    let account = "{ jetstream { cluster_traffic: owner } }";
    let text = &format!("prof_port: 1, jetstream {{ unique_tag: a }}, accounts {{ A {account}, B {account} }}");
    let names = "accounts.jetstream.cluster_traffic, jetstream.unique_tag, prof_port";
    assert_eq!(config(text).warnings, [format!("These settings have no effect in corelay: {names}")]);
}

#[test]
fn a_security_setting_that_nats_server_passes_over_is_refused_or_has_its_own_warning() {
    for text in ["authorization { password: p }", "ws { port: 1, no_tls: true, authorization { password: p } }"] {
        assert!(error(text).starts_with("main:1: password: a password needs a user"), "{text}");
    }
    for (text, warning) in [
        ("authorization { token: t, permissions { pub: a } }", "default_permissions: they bind nobody"),
        ("authorization { users: [{ user: a, permissions { pub: [] } }] }", "permissions: as in nats-server, an empty"),
        ("accounts { A { exports: [{ stream: a, accounts: [] }] } }", "exports: as in nats-server, an empty"),
    ] {
        assert!(
            matches!(&config(text).warnings[..], [line] if line.starts_with(&format!("main:1: {warning}"))),
            "{text}"
        );
    }
}

#[test]
fn what_corelay_lacks_is_refused_by_name_even_if_it_is_a_variable() {
    for (text, problem) in [
        ("mqtt {}, X: $mqtt, X: 1, port: $X", "mqtt: corelay does not support MQTT"),
        ("Mqtt { port: 1 }", "Mqtt: corelay does not support MQTT"),
        ("authorization { auth_callout {} }", "auth_callout: corelay does not support auth callout"),
        ("resolver: MEMORY", "resolver: corelay does not support operator JWTs"),
    ] {
        assert_eq!(error(text), format!("main:1: {problem}"));
    }
}

#[test]
fn no_error_repeats_a_secret() {
    let seed = nkeys::KeyPair::new_user().seed().unwrap();
    for text in [
        "authorization: a7777",
        "authorization { token: 7777 }",
        "authorization { user: a, password: 77777777777777777777777 }",
        "authorization { user: a, password: $x7777 }",
        "authorization { user: a, password: $2b$11$7777 }",
        "authorization { user: a, password: a;x7777 }",
        "authorization { users: ['a:7777'] }",
        "authorization { users: 'a:7777' }",
        "accounts { A: 'a:7777' }",
        "remote_syslog: 'tcp://a:7777@h:1'",
        "jetstream { key: a7777 }",
        &format!("authorization {{ users: [{{ nkey: {seed} }}] }}"),
    ] {
        let found = error(text);
        assert!(found.starts_with("main:1: ") && !found.contains("7777") && !found.contains(&seed), "{found}");
    }
    assert!(error("authorization { token: $API_TOKEN }").contains("$API_TOKEN"));
    assert!(!format!("{:?}", config("authorization { user: a, password: a7777 }").access).contains("7777"));
}

#[test]
fn copies_of_default_permissions_are_bounded() {
    let users: String = (0..300).map(|n| format!("{{ user: u{n} }},")).collect();
    let text = format!("authorization {{ permissions {{ pub: {} }}, users: [{users}] }}", "a".repeat(1 << 20));
    assert_eq!(error(&text), "main:1: default_permissions: a copy for each user takes more than 256 MiB");
}
