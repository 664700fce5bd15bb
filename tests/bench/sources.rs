//! `compare` with running servers and saved results: what it pairs, what it leaves out, and what it leaves alone.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Server, bench, error_of, json_of, mock, path_in, server_binary, take_turn};

/// Results that version 0.1.0 saved: two runs of corelay and nats-server in `small`, `quiet` and `js-one`.
const EARLIER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bench-results-0.1.json");
const BRIEFLY: &str = "--runs 2 --warmup 0 --duration 100ms";

fn request(server: &Server, subject: &str, body: &str) -> Value {
    let mut client = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    write!(client, "CONNECT {{\"verbose\":false}}\r\nSUB in 1\r\nPUB {subject} in {}\r\n{body}\r\n", body.len())
        .unwrap();
    let mut lines = BufReader::new(client).lines().map(Result::unwrap).skip_while(|line| !line.starts_with("MSG "));
    serde_json::from_str(&lines.nth(1).unwrap()).unwrap()
}

fn cases<'a>(report: &'a Value, scenario: usize, server: &str) -> Vec<&'a Value> {
    report["scenarios"][scenario]["cases"].as_array().unwrap().iter().filter(|case| case["server"] == server).collect()
}

#[test]
fn a_running_server_takes_turns_with_a_started_one_and_keeps_its_streams() {
    let directory = tempfile::tempdir().unwrap();
    let (store, out, restart) =
        (path_in(&directory, "store"), path_in(&directory, "out"), path_in(&directory, "r.toml"));
    fs::write(&restart, "kind = \"js-restart\"\nmessages = 10\n[target]\nrestart = 1e6\n").unwrap();
    let server = Server::start_with(&["-js", "-sd", &store]);
    request(&server, "$JS.API.STREAM.CREATE.ORDERS", r#"{"name":"ORDERS","subjects":["orders.>"]}"#);
    assert_eq!(request(&server, "orders.1", "kept")["seq"], 1);
    let streams = || {
        let list = request(&server, "$JS.API.STREAM.LIST", "");
        (list["total"].clone(), list["streams"][0]["state"].clone())
    };
    let (before, live) = (streams(), format!("live: nats://127.0.0.1:{}", server.port));

    let mut command = bench(&format!("compare small js-one --no-baselines --store-max 50MB {BRIEFLY}"));
    let report = json_of(command.args([&restart, "--server", &live, "--peer", &server_binary(), "--out", &out]));
    assert_eq!(report["servers"][0]["origin"], json!({"kind": "running", "streams_checked": true}));
    assert_eq!(report["servers"][0]["version"], report["servers"][1]["version"]);
    for scenario in [0, 1] {
        let [case] = cases(&report, scenario, "live")[..] else { panic!("{report}") };
        assert!(case["runs"].as_array().unwrap().len() == 2 && case["msgs_per_cpu_s"].is_null(), "{case}");
    }
    assert_eq!(report["scenarios"][2]["skipped"][0], "live, because the rig restarts only a server that it started");
    let text = fs::read_to_string(format!("{out}/results.md")).unwrap();
    assert!(text.contains("| not measured |") && text.contains("CPU time and memory are not measured"), "{text}");

    let error = error_of(bench("compare small --prefix orders --server").arg(&live));
    assert!(error.contains("its stream ORDERS listens under orders.>"), "{error}");
    let error = error_of(bench("small --prefix orders.eu").args(server.flags()));
    assert!(error.contains("its stream ORDERS listens under orders.eu.>"), "{error}");
    assert_eq!(streams(), before);
}

#[test]
fn running_servers_are_paired_and_measured_by_their_process_ids() {
    let server = Server::start_with(&["--user", "ann", "--pass", "s3cret"]);
    let [_, pid] = server.flags();
    let url = format!("nats://ann:s3cret@127.0.0.1:{}", server.port);
    let mut command = bench(&format!("compare quiet --rate 500 {BRIEFLY}"));
    let report = json_of(command.args(["--server", &format!("a: {url}"), "--peer", &url, &pid.replace('=', "=a=")]));
    let [ours, theirs] = &report["scenarios"][0]["cases"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(ours["ratios"]["p99"]["interval"]["pairing"], "paired");
    assert!(ours["peak_bytes"].is_object() && theirs["peak_bytes"].is_null());
    assert!(report["jitter"].is_null() && !report.to_string().contains("s3cret"));
}

#[test]
fn saved_results_give_their_scenarios_and_are_not_paired_with_new_runs() {
    let (_turn, directory) = (take_turn(), tempfile::tempdir().unwrap());
    let (old, new) = (path_in(&directory, "old"), path_in(&directory, "new"));
    let mut command = bench(&format!("compare quiet --rate 500 --no-baselines {BRIEFLY}"));
    let saved = json_of(command.args(["--server", &server_binary(), "--out", &old]));
    let mut command = bench("compare --runs 3 --no-baselines");
    let report = json_of(command.args(["--server", &server_binary(), "--peer", &old, "--out", &new]));

    assert_eq!(report["scenarios"][0]["settings"], saved["scenarios"][0]["settings"]);
    assert_eq!(cases(&report, 0, "old")[0]["latency"], saved["scenarios"][0]["cases"][0]["latency"]);
    assert_eq!(report["scenarios"][0]["cases"][0]["ratios"]["p50"]["interval"]["pairing"], "unpaired");
    let page = fs::read_to_string(format!("{new}/report.html")).unwrap();
    assert!(page.contains("cannot be paired") && !page.contains("other conditions"));

    let error = error_of(bench("compare --server").arg(format!("{new}#old")));
    assert!(error.contains("it took old from results.json"), "{error}");
    let output = bench("compare quiet --rate 501 --server").arg(&old).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && errors.contains("a load that differs in rate"), "{errors}");
}

#[test]
fn results_of_an_earlier_version_give_the_ratios_that_they_had() {
    let saved: Value = serde_json::from_str(&fs::read_to_string(EARLIER).unwrap()).unwrap();
    let report = json_of(bench("compare --server").args([EARLIER, "--peer", &format!("{EARLIER}#nats-server")]));
    for scenario in 0..3 {
        let verdicts = |report: &Value| report["scenarios"][scenario]["verdicts"].as_array().unwrap().clone();
        assert!(!verdicts(&saved).is_empty() && verdicts(&saved).len() == verdicts(&report).len());
        for (was, is) in verdicts(&saved).iter().zip(verdicts(&report)) {
            assert!((was["ratio"].as_f64().unwrap() / is["ratio"].as_f64().unwrap() - 1.0).abs() < 1e-9, "{was} {is}");
            assert_eq!(is["interval"]["pairing"], "paired");
        }
    }
}

#[test]
fn a_source_that_cannot_be_used_is_one_line() {
    let directory = tempfile::tempdir().unwrap();
    let (other, refusing) = (path_in(&directory, "other.json"), mock("INFO {}\r\n-ERR 'Authorization Violation'\r\n"));
    fs::write(&other, "{}").unwrap();
    let idle = mock("INFO {}\r\nPONG\r\n");
    for (args, expected) in [
        (vec![other.as_str()], "these are not results of `corelay bench`"),
        (vec![&path_in(&directory, "")], "results.json: No such file"),
        (vec![&format!("{EARLIER}#relay")], "after # may come one of: corelay, nats-server"),
        (vec![&format!("nats://ann:s3cret@{refusing}")], "it refused the login"),
        (vec![&format!("nats://ann:s3cret@{idle} -js")], "only a binary takes variables and arguments"),
        (vec![&idle, "--peer", &idle, "--pid", "1"], "so write LABEL=PID"),
        (vec![&idle, "--pid", "b=1"], "it names no running server"),
        (vec![&idle, "--grid", "spin=0"], "a command for the rig to start"),
    ] {
        let error = error_of(bench("compare small --server").args(&args));
        assert!(error.contains(expected) && !error.contains("s3cret"), "{args:?}: {error}");
    }
}

#[test]
fn a_login_that_may_not_list_streams_still_runs_and_the_report_says_so() {
    let directory = tempfile::tempdir().unwrap();
    let (config, store) = (path_in(&directory, "server.conf"), path_in(&directory, "store"));
    fs::write(&config, "authorization { users: [{user: ann, password: pw, permissions: {publish: \"bench.>\"}}] }")
        .unwrap();
    let server = Server::start_with(&["-c", &config, "-js", "-sd", &store]);
    let report = json_of(bench("small --warmup 0 --duration 10ms --user ann --password pw").args(server.flags()));
    assert_eq!(report["servers"][0]["origin"]["streams_checked"], false);
}
