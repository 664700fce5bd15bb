//! Grids of settings and `--explain`: that a planted cause gets the blame, and that a missing source is named.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::first_case;
use crate::support::{Server, bench, error_of, json_of, mock, mock_monitor, path_in, reserved_port, take_turn};

const CORELAY: &str = env!("CARGO_BIN_EXE_corelay");

/// Only corelay has these settings and endpoints.
fn is_another_server() -> bool {
    std::env::var_os("SERVER_BIN").is_some()
}

#[test]
fn a_grid_runs_each_point_on_its_settings_beside_the_peer() {
    let (_turn, directory) = (take_turn(), tempfile::tempdir().unwrap());
    let (load, out) = (path_in(&directory, "load.toml"), path_in(&directory, "out"));
    // Each subject comes again after 20 ms, and so after some churn.
    fs::write(&load, "subjects = 20\nrate = 1000\nchurn = 2000\nwarmup = \"0\"\nduration = \"200ms\"\n").unwrap();
    let mut command = bench("compare --runs 1 --no-baselines --explain --grid l1_size=off,1024 --grid stripes=1");
    command.args(["--grid", "read_budget=4KB", &load, "--server", CORELAY, "--peer", CORELAY, "--out", &out]);
    let report = json_of(&mut command);

    let cases = report["scenarios"][0]["cases"].as_array().unwrap();
    let point = |l1_size| json!({"l1_size": l1_size, "generation_stripes": "1", "read_budget": "4KB"});
    let settings: Vec<_> = cases.iter().map(|case| case["settings"].clone()).collect();
    assert_eq!(settings, [point("off"), point("1024"), Value::Null]);
    assert_eq!(cases[0]["l1_hit_rate"]["max"], 0.0);
    assert!(
        cases[2]["runs"][0]["l1_hits"].as_u64().unwrap() + cases[2]["runs"][0]["l1_misses"].as_u64().unwrap() >= 200
    );
    assert!(cases.iter().all(|case| case["explanation"]["all"]["matched"] == 200), "{report}");

    let read = |name: &str| fs::read_to_string(format!("{out}/{name}")).unwrap();
    let page = read("report.html");
    assert!(
        ["load-grid-p99.svg", "load-grid-l1.svg", "load-explained.svg"].iter().all(|name| page.contains(&read(name)))
    );
    assert!(read("results.md").contains("2 of those 2 were matched"));
}

#[test]
fn a_grid_of_a_scenarios_settings_runs_every_server_on_each_load() {
    let (_turn, directory) = (take_turn(), tempfile::tempdir().unwrap());
    let mut command = bench("compare quiet --rate 500 --runs 1 --no-baselines --warmup 0 --duration 100ms");
    command.args("--grid fanout=1,3 --grid spin=0 --grid size=1KiB".split(' '));
    let report = json_of(command.args(["--server", CORELAY, "--peer", CORELAY, "--out", &path_in(&directory, "")]));

    let cases = report["scenarios"][0]["cases"].as_array().unwrap();
    let found: Vec<_> = cases.iter().map(|case| json!([case["settings"], case["latency"]["count"]])).collect();
    let expected = [("1", 50), ("3", 150)].map(|(subscribers, count)| {
        let ours = json!({"subscribers": subscribers, "spin": "0", "size": "1KiB"});
        [json!([ours, count]), json!([{"subscribers": subscribers, "size": "1KiB"}, count])]
    });
    assert_eq!(found, expected.concat());
    assert!(fs::read_to_string(directory.path().join("quiet-grid-p99.svg")).unwrap().contains("against subscribers"));
}

#[test]
fn a_shown_scenario_loads_unchanged() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let copy = path_in(&directory, "mine.toml");
    fs::write(&copy, bench("show Mixed").output().unwrap().stdout).unwrap();
    let settings = |scenario: &str| {
        let report = json_of(bench("--warmup 0 --duration 10ms").arg(scenario).args(server.flags()));
        report["scenarios"][0]["settings"].clone()
    };
    assert_eq!(settings(&copy), settings("mixed"));
    assert!(error_of(&mut bench("show smal")).contains("did you mean \"small\"?"));
}

#[test]
fn a_server_started_as_advised_explains_requests_acks_gets_and_deliveries() {
    if is_another_server() {
        return;
    }
    let ((_reservation, port), store) = (reserved_port(), tempfile::tempdir().unwrap());
    let explain = |scenario: &str, server: &Server| {
        let mut command = bench(&format!("{scenario} --explain --monitor {port} --rate 500 --arrivals constant"));
        command.args(["--warmup", "0", "--duration", "200ms"]).args(server.flags());
        command
    };
    let error = error_of(&mut explain("js-publish-latency", &Server::start()));
    let advised = error.split('`').nth(1).unwrap().split(' ');
    let server = Server::start_with(&advised.chain(["-sd", &path_in(&store, "store")]).collect::<Vec<_>>());
    for (scenario, part) in [
        ("reqrep-latency --slow-workers 4", "responder"),
        ("js-publish-latency", "sync"),
        ("js-deliver-latency", "sync"),
        ("js-deliver-latency --storage memory --batch 1 --pulls 1 --slow-workers 1 --work-time 5ms", "consumer"),
        ("kv-put-latency --subjects 20", "sync"),
        ("kv-get-latency --subjects 20", "route"),
    ] {
        let explanation = first_case(&json_of(&mut explain(scenario, &server)))["explanation"].clone();
        assert!(
            explanation["all"]["matched"] == 100 && explanation["problems"] == json!([]),
            "{scenario}: {explanation}"
        );
        let parts = explanation["all"]["parts"].as_array().unwrap();
        assert!(parts.iter().any(|it| it["part"] == part), "{scenario}: {explanation}");
    }
}

#[test]
fn the_least_read_budget_and_no_l1_lose_no_message() {
    let _turn = take_turn();
    let mut command =
        bench("compare large --size 20KB --subjects 3 --runs 1 --no-baselines --warmup 0 --duration 150ms");
    command.args("--grid io=auto,epoll --grid read_budget=4KB --grid l1=off --server".split(' ')).arg(CORELAY);
    assert_eq!(json_of(&mut command)["scenarios"][0]["cases"].as_array().unwrap().len(), 2);
}

#[test]
fn a_stopped_broker_gets_the_blame_and_thin_sampling_is_named() {
    if is_another_server() {
        return;
    }
    let (_reservation, port) = reserved_port();
    let explain = |server: &Server, flags: &str| {
        let mut command = bench(&format!("--explain --monitor {port} --rate 1000 --warmup 0 {flags}"));
        first_case(&json_of(command.args(server.flags())))["explanation"].clone()
    };
    let server = Server::start_with(&["-m", &port.to_string(), "--latency_sampling", "1"]);
    let explanation = server.freeze_during(Duration::from_millis(500), || explain(&server, "--duration 1500ms"));
    let slowest = &explanation["slowest"];
    assert_eq!(slowest["deliveries"], 15);
    assert!(slowest["matched"].as_u64().unwrap() >= 10 && explanation["shares_clock"] == true, "{explanation}");
    let socket = slowest["parts"].as_array().unwrap().iter().find(|part| part["part"] == "socket").unwrap();
    assert!(socket["share"].as_f64().unwrap() > 0.6 && socket["side"] == "inside", "{explanation}");
    let worst = &explanation["worst"][0];
    let parts_ns = worst["parts_ns"].as_object().unwrap().values().map(|ns| ns.as_u64().unwrap());
    assert_eq!(worst["latency_ns"], parts_ns.sum::<u64>());
    drop(server);

    let server = Server::start_with(&["-m", &port.to_string(), "--latency_sampling", "1000000"]);
    let explanation = explain(&server, "--duration 200ms");
    assert!(
        explanation["problems"][0].as_str().unwrap().ends_with("start it with --latency_sampling 1"),
        "{explanation}"
    );
}

#[test]
fn what_cannot_be_explained_or_varied_is_one_line_that_says_what_to_set() {
    const VARZ: (&str, &str) = ("/varz", r#"{"server_id":"A"}"#);
    const OFF: &str =
        r#"{"shard":0,"shards":1,"sampling":"off","now_ns":0,"next":0,"end":0,"missed":0,"abandoned":0,"messages":[]}"#;
    let (server, closed) = (mock("INFO {\"server_id\":\"A\"}\r\nPONG\r\n"), reserved_port());
    for (monitor, expected) in [
        (closed.1.to_string(), " --latency_sampling 1`, or name the port that it has with --monitor"),
        (mock_monitor(&[]), "it is no monitoring port"),
        (mock_monitor(&[("/varz", r#"{"server_id":"B"}"#)]), "it belongs to another server"),
        (mock_monitor(&[VARZ]), "there is no /latencyz/samples, so this server does not time messages"),
        (mock_monitor(&[VARZ, ("/latencyz/samples", "<html>")]), "/latencyz/samples cannot be read"),
        (mock_monitor(&[VARZ, ("/latencyz/samples", OFF)]), "start it with --latency_sampling 1"),
    ] {
        let error = error_of(bench("--explain").args(["--server", &server, "--monitor", &monitor]));
        assert!(error.contains(expected), "{error}");
    }
    let error = error_of(bench("small --explain").args(["--server", &server, "--monitor", &closed.1.to_string()]));
    assert!(error.contains("add `--rate 1000 --size 32`") && error.contains("--latency_sampling 1`"), "{error}");
    for (args, expected) in [
        ("js-restart --explain", "such as `js-publish-latency`"),
        ("quiet --grid size=16,64", "--grid size=16: quiet: size must be from 32"),
        ("quiet --grid streams=1,2", "--grid streams does not apply"),
        ("small --grid strypes=1", "did you mean \"stripes\"?"),
        ("scaling --grid shards=1", "it sweeps shards itself"),
    ] {
        let error = error_of(bench(&format!("compare {args} --server")).arg(CORELAY));
        assert!(error.contains(expected), "{args}: {error}");
    }
}
