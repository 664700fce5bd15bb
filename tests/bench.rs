//! Runs `corelay bench` briefly against a real server, for correctness. Nothing here asserts a speed.
//!
//! The server is corelay, or the binary that `SERVER_BIN` names.

#[path = "bench/access.rs"]
mod access;
#[path = "bench/cluster_script.rs"]
mod cluster_script;
#[path = "bench/experiments.rs"]
mod experiments;
#[path = "bench/jetstream.rs"]
mod jetstream;
#[path = "bench/links.rs"]
mod links;
#[path = "bench/sources.rs"]
mod sources;
#[path = "bench/support.rs"]
mod support;

use std::fs;
use std::time::Duration;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::Value;
use support::{Server, Tamper, bench, error_of, json_of, mock, path_in, server_binary, tampering_proxy};

fn first_case(report: &Value) -> &Value {
    &report["scenarios"][0]["cases"][0]
}

#[test]
fn throughput_scenarios_run_and_verify() {
    let (server, mut delivered) = (Server::start(), 0);
    for args in [
        "small",
        "large --size 300KiB",
        "fanout --connections 5 --threads 2",
        "churn --subjects 1000",
        "medium --publishers 3 --subjects 7 --threads 2",
        "reqrep --connections 20 --threads 2",
        "reqrep --connections 5 -H A:1 --size-max 1KiB --slow-workers 1",
        "medium -H A:1 -H B:2",
        "mixed --threads 2 --slow-workers 1",
    ] {
        let report = json_of(bench(&format!("{args} --warmup 0 --duration 300ms")).args(server.flags()));
        let run = &first_case(&report)["runs"][0];
        assert_eq!(report["scenarios"][0]["measure"], "throughput", "{args}");
        assert!(run["elapsed_s"].as_f64().unwrap() > 0.0 && run["peak_bytes"].as_u64().unwrap() > 0, "{args}: {run}");
        delivered += run["delivered"].as_u64().unwrap();
    }
    assert!(delivered > 0);
}

#[test]
fn a_running_server_is_named_as_it_names_itself() {
    let server = Server::start();
    let report = json_of(bench("idle --connections 1 --warmup 0 --duration 1ms").args(server.flags()));
    let printed = std::process::Command::new(server_binary()).arg("-v").output().unwrap().stdout;
    assert_eq!(report["servers"][0]["version"], String::from_utf8(printed).unwrap().trim());
}

#[test]
fn every_message_due_in_the_measured_time_is_timed_once_per_subscription() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let mixed = path_in(&directory, "mixed.toml");
    fs::write(&mixed, "\u{feff}subjects = 50\r\nliterals = 5\r\nwildcards = 4\r\nsubscribers = 2\r\n").unwrap();
    for (scenario, flags, count) in [
        ("quiet", "", 200),
        ("quiet", "--burst 20", 200),
        ("quiet", "--publishers 2 --connections 3 --threads 2", 600),
        ("busy", "", 200),
        ("frozen", "", 200),
        (mixed.as_str(), "", 2 * (200 + 20)),
        (mixed.as_str(), "--queue-members 3 --threads 2", 2 * (200 + 20)),
        ("mixed", "--slow-workers 1", 200),
        ("reqrep-latency", "--arrivals constant --slow-workers 1 --threads 2", 200),
        ("reqrep-latency", "--arrivals constant --window 1", 200),
    ] {
        let mut command = bench(&format!("--rate 1000 --warmup 100ms --duration 200ms {flags}"));
        let report = json_of(command.arg(scenario).args(server.flags()));
        assert_eq!(first_case(&report)["latency"]["count"], count, "{scenario} {flags}");
    }
}

#[test]
fn samples_and_the_interval_log_hold_the_run_and_the_seed_repeats_it() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let (csv, log) = (path_in(&directory, "samples.csv"), path_in(&directory, "latency.hlog"));
    let due_times = |seed: u64| {
        let mut command =
            bench(&format!("quiet --arrivals poisson --seed {seed} --rate 2k --warmup 50ms --duration 200ms"));
        let report = json_of(command.args(["--samples", &csv, "--hdr-log", &log]).args(server.flags()));
        assert_eq!(report["scenarios"][0]["settings"]["seed"], seed);
        let text = fs::read_to_string(&csv).unwrap();
        let rows = text.strip_prefix("rate,publisher,subscriber,seq,due_ns,sent_ns,received_ns\n").unwrap().lines();
        let rows: Vec<Vec<u64>> = rows.map(|row| row.split(',').map(|cell| cell.parse().unwrap()).collect()).collect();
        assert_eq!(first_case(&report)["latency"]["count"], rows.len());
        assert!(rows.iter().all(|row| (50_000_000..250_000_000).contains(&row[4]) && row[4..].is_sorted()));
        rows.iter().map(|row| row[4]).collect::<Vec<_>>()
    };
    let first = due_times(7);
    assert!(first == due_times(7) && first != due_times(8));

    let log = fs::read(&log).unwrap();
    let intervals =
        IntervalLogIterator::new(&log).filter(|entry| matches!(entry.as_ref().unwrap(), LogEntry::Interval(_)));
    assert_eq!(intervals.count(), 4);
}

#[test]
fn a_server_frozen_for_200_ms_shows_in_the_percentiles() {
    let server = Server::start();
    let run = || json_of(bench("quiet --rate 1000 --warmup 0 --duration 3s").args(server.flags()));
    let report = server.freeze_during(Duration::from_millis(200), run);
    // The slowest 1% are the 30 messages due first in the stall. A closed loop would have sent only one of them.
    let latency = &first_case(&report)["latency"];
    assert_eq!(latency["count"], 3000);
    assert!(latency["p99_ns"].as_u64().unwrap() >= 150_000_000, "{latency}");
}

#[test]
fn a_slow_workers_backlog_counts_as_latency() {
    let server = Server::start();
    let mut command = bench("quiet --rate 1000 --warmup 0 --duration 100ms --slow-workers 1 --work-time 3ms");
    // The last of 100 messages is due after 99 ms, and cannot be done before 300 ms.
    let latency = first_case(&json_of(command.args(server.flags())))["latency"].clone();
    assert!(latency["count"] == 100 && latency["max_ns"].as_u64().unwrap() >= 200_000_000, "{latency}");
}

#[test]
fn a_lost_duplicated_reordered_or_damaged_message_fails_the_run() {
    let server = Server::start();
    let twenty = "quiet --rate 200 --warmup 0 --duration 100ms --timeout 3s";
    for (args, tamper, at, expected) in [
        (twenty, Tamper::Drop, 5, "message 5 was lost or reordered"),
        (twenty, Tamper::Drop, 19, "message 19 was lost"),
        (twenty, Tamper::Duplicate, 5, "message 5 was duplicated"),
        (twenty, Tamper::Duplicate, 19, "message 19 was duplicated"),
        (twenty, Tamper::Delay, 5, "message 5 was lost or reordered"),
        (twenty, Tamper::Damage, 5, "message 5 arrived with the wrong payload"),
        ("small --duration 20s", Tamper::Drop, 1000, "message 1000 was lost or reordered"),
        ("reqrep --connections 1 --duration 20s", Tamper::Duplicate, 0, "was duplicated"),
        (&format!("{twenty} --queue-members 1"), Tamper::Drop, 5, "message 5 was lost"),
        (&format!("{twenty} --queue-members 2"), Tamper::Duplicate, 5, "was duplicated"),
        (&format!("{twenty} --queue-members 1"), Tamper::Delay, 5, "message 5 was reordered"),
        ("reqrep-latency --connections 1 --rate 1k --duration 100ms", Tamper::Duplicate, 0, "was duplicated"),
    ] {
        let error = error_of(bench(args).args(["--server", &tampering_proxy(server.port, tamper, at)]));
        assert!(error.contains(expected), "{args}, {tamper:?} at {at}: {error}");
    }
    let untouched = json_of(bench(twenty).args(["--server", &tampering_proxy(server.port, Tamper::Drop, 20)]));
    assert_eq!(first_case(&untouched)["latency"]["count"], 20);
}

#[test]
fn compare_runs_each_server_and_writes_the_report() {
    let directory = tempfile::tempdir().unwrap();
    let (tiny, out) = (path_in(&directory, "tiny.toml"), path_in(&directory, "out"));
    let scenario = "description = \"<script>\"\nkind = \"idle\"\nconnections = 20\n[target]\nmemory = 1000\n";
    fs::write(&tiny, scenario).unwrap();
    let binary = shlex::try_quote(&server_binary()).unwrap().into_owned();
    let mut command = bench("compare medium quiet --runs 2 --warmup 0 --duration 100ms");
    command.args([&tiny, "--server", &format!("<a>: {binary}"), "--peer", &format!("b: {binary}"), "--out", &out]);
    let report = json_of(&mut command);

    for (index, servers) in
        [&["<a>", "b", "bare relay"][..], &["<a>", "b", "bare relay"], &["<a>", "b"]].iter().enumerate()
    {
        let cases = report["scenarios"][index]["cases"].as_array().unwrap();
        let defaults =
            cases.iter().filter(|case| case["spin"] == "default").map(|case| case["server"].as_str().unwrap());
        assert_eq!(defaults.collect::<Vec<_>>(), *servers);
        assert!(cases.iter().all(|case| case["runs"].as_array().unwrap().len() == 2));
    }
    assert_eq!(report["scenarios"][1]["cases"][0]["latency"]["count"], 2000);
    assert_eq!(report["scenarios"][2]["verdicts"][0]["met"], true);
    assert_eq!(report["jitter"]["count"], 100_000);
    let ratio = &report["scenarios"][1]["cases"][0]["ratios"]["p50"];
    let [low, value, high] =
        [&ratio["interval"]["low"], &ratio["value"], &ratio["interval"]["high"]].map(|bound| bound.as_f64().unwrap());
    assert!(low <= value && value <= high && ratio["interval"]["pairing"] == "paired", "{ratio}");
    assert_eq!(ratio["interval"]["within_noise"], low <= 1.0 && 1.0 <= high);

    let read = |name: &str| fs::read_to_string(format!("{out}/{name}")).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&read("results.json")).unwrap(), report);
    assert!(read("results.md").contains("only 2 runs of each case"));
    let page = read("report.html");
    assert!(page.contains(&read("quiet-percentiles.svg")) && page.contains(&read("quiet-timeline.svg")));
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<a>"));
}

#[test]
fn compare_sweeps_rates_and_shards_as_far_as_the_machine_allows() {
    let directory = tempfile::tempdir().unwrap();
    let (rates, shards) = (path_in(&directory, "rates.toml"), path_in(&directory, "shards.toml"));
    fs::write(&rates, "[sweep]\nrates = [500, 1000]\np99 = \"1h\"\n").unwrap();
    fs::write(&shards, "[sweep]\nshards = [1, 1024]\n").unwrap();
    let mut command = bench("compare --runs 1 --no-baselines --warmup 0 --duration 100ms");
    let report =
        json_of(command.args([&rates, &shards, "--server", &server_binary(), "--out", &path_in(&directory, "")]));
    assert_eq!(report["scenarios"][0]["held_rates"][0]["rate"], 1000);
    assert!(directory.path().join("rates-p99.svg").exists() && directory.path().join("shards-shards.svg").exists());
    assert!(report["scenarios"][1]["cases"].as_array().unwrap().iter().all(|case| case["shards"] == 1));
    assert!(report["scenarios"][1]["skipped"][0].as_str().unwrap().starts_with("1024 shards"));
}

#[test]
fn compare_fails_for_a_server_that_does_not_start_or_on_request_for_a_missed_target() {
    let directory = tempfile::tempdir().unwrap();
    let strict = path_in(&directory, "strict.toml");
    fs::write(&strict, "kind = \"idle\"\n[target]\nmemory = 0\n").unwrap();
    let binary = shlex::try_quote(&server_binary()).unwrap().into_owned();
    for (server, expected) in [(binary.clone(), "missed: strict"), (format!("{binary} --no-such-flag"), "cannot start")]
    {
        let mut command = bench("compare --check --runs 1 --no-baselines --warmup 0 --duration 10ms");
        let output = command.args([&strict, "--server", &server, "--peer", &binary]).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && errors.lines().last().unwrap().contains(expected), "{errors}");
        assert!(String::from_utf8(output.stdout).unwrap().contains("MISSED"));
    }
}

#[test]
fn a_wrong_url_or_a_refused_login_is_one_line() {
    let refusing = mock("INFO {\"auth_required\":true}\r\n-ERR 'Authorization Violation'\r\n");
    let closed = support::reserved_port();
    for (url, expected) in [
        ("http://127.0.0.1".to_string(), "the scheme `http` is not supported"),
        ("nats://ann:s3cret@127.0.0.1:port".into(), "the port must be a number"),
        (format!("127.0.0.1:{}", closed.1), "cannot connect: Connection refused"),
        (format!("nats://ann:s3cret@{refusing}"), "it refused the login: Authorization Violation"),
        (mock("HTTP/1.1 400 Bad Request\r\n"), "not the NATS protocol"),
        (format!("tls://ann:s3cret@{}", mock("INFO {}\r\nPONG\r\n")), "it does not offer TLS"),
        (mock("INFO {\"max_payload\":8}\r\nPONG\r\n"), "its max_payload is 8 bytes"),
    ] {
        let error = error_of(bench("small").args(["--server", &url]));
        assert!(error.contains(expected) && !error.contains("s3cret"), "{url}: {error}");
    }
}

#[test]
fn a_bad_scenario_or_flag_is_one_line() {
    let directory = tempfile::tempdir().unwrap();
    let (bad, unused) = (path_in(&directory, "bad.toml"), mock(""));
    fs::write(&bad, "size = 64\nrtae = 10\n").unwrap();
    let error = error_of(bench("--server").args([&unused, &bad]));
    assert!(error.contains(&format!("{bad}:2: unknown key `rtae`")), "{error}");
    for (args, expected) in [
        ("smal", "no such file or built-in scenario"),
        ("small --size 3", "size must be from 16"),
        ("idle --connections 1M", "1000000 connections need"),
        ("scaling", "needs `corelay bench compare`"),
    ] {
        let error = error_of(bench(args).args(["--server", &unused]));
        assert!(error.contains(expected), "{args}: {error}");
    }
    assert!(error_of(&mut bench("compare --server ./no-such-server")).contains("cannot start ./no-such-server"));
}
