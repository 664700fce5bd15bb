//! The JetStream scenarios: that they run, that they clean up, and that a server's fault fails them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::first_case;
use crate::support::{
    Server, Tamper, bench, error_of, json_of, mock, path_in, selective_proxy, server_binary, take_turn,
};

/// The directory comes first, so that a test drops it after the server.
fn start() -> (TempDir, Server) {
    let store = tempfile::tempdir().unwrap();
    let server = Server::start_with(&["-js", "-sd", &path_in(&store, "store")]);
    (store, server)
}

/// Sends `operations`, and returns the line after the first MSG.
fn first_payload(server: &Server, operations: &str) -> Vec<u8> {
    let mut client = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    write!(client, "CONNECT {{\"verbose\":false}}\r\n{operations}").unwrap();
    let lines = BufReader::new(client).split(b'\n').map(Result::unwrap);
    lines.skip_while(|line| !line.starts_with(b"MSG ")).nth(1).unwrap()
}

fn stream_count(server: &Server) -> u64 {
    let info = first_payload(server, "SUB answer 1\r\nPUB $JS.API.INFO answer 0\r\n\r\n");
    serde_json::from_slice::<Value>(&info).unwrap()["streams"].as_u64().unwrap()
}

fn names_in(directory: &str) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn publishing_runs_and_leaves_no_stream() {
    let ((_store, server), mut acknowledged) = (start(), 0);
    for args in ["js-publish", "js-dedup", "js-one-default --subjects 1", "js-dedup --size 300KiB --in-flight 3"] {
        let report = json_of(bench(&format!("{args} --warmup 0 --duration 200ms")).args(server.flags()));
        let run = &first_case(&report)["runs"][0];
        assert_eq!(report["scenarios"][0]["measure"], "stream", "{args}");
        assert!(run["peak_bytes"].as_u64().unwrap() > 0 && run["cut_short"] == false, "{args}: {run}");
        acknowledged += run["delivered"].as_u64().unwrap();
    }
    assert!(acknowledged > 0);
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn a_bucket_is_put_to_and_read_back_and_a_wrong_ack_fails_the_run() {
    let (_store, server) = start();
    for scenario in ["kv-put --subjects 300", "kv-get --subjects 300", "kv-get --subjects 1"] {
        let report = json_of(bench(&format!("{scenario} --warmup 0 --duration 150ms")).args(server.flags()));
        assert_eq!(report["scenarios"][0]["measure"], "stream", "{scenario}");
    }
    // The first put after the 300 that fill the bucket.
    let proxy = selective_proxy(server.port, "\"seq\":301", Tamper::Rewrite(":301", ":300"), 0);
    let error = error_of(bench("kv-put --subjects 300 --warmup 0 --duration 50ms --server").arg(proxy));
    assert!(error.contains("publish 301 was not acknowledged as it should be"), "{error}");
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn many_streams_and_many_connections_run_in_files_and_in_memory() {
    let (_store, server) = start();
    for args in [
        "js-many-streams --threads 2",
        "js-many-clients --threads 2",
        "js-dedup --streams 2 --connections 5 --in-flight 20 --storage memory -H A:1 --size-max 2KiB",
        "kv-put --subjects 20 --streams 2 --connections 5 --in-flight 9 -H A:1 --size-max 2KiB --threads 2",
        "kv-get --subjects 20 --streams 3 --storage memory",
    ] {
        let report = json_of(bench(&format!("{args} --warmup 0 --duration 150ms")).args(server.flags()));
        assert_eq!(report["scenarios"][0]["measure"], "stream", "{args}");
    }
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn every_publish_put_get_and_delivery_that_is_due_is_timed_once() {
    let (_store, server) = start();
    for (args, count) in [
        ("js-publish-latency", 200),
        ("js-publish-latency --streams 2 --in-flight 1 --threads 2", 200),
        ("kv-put-latency --subjects 50", 200),
        ("kv-get-latency --subjects 50", 200),
        ("js-deliver-latency -H A:1", 200),
        ("js-deliver-latency --streams 2 --connections 3 --size-max 2KiB --threads 2", 600),
        ("js-deliver-latency --queue-members 3 --slow-workers 1 --storage memory", 200),
    ] {
        let mut command = bench(&format!("{args} --rate 1000 --arrivals constant --warmup 100ms --duration 200ms"));
        assert_eq!(first_case(&json_of(command.args(server.flags())))["latency"]["count"], count, "{args}");
    }
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn publishers_that_share_a_stream_must_not_share_a_sequence() {
    let (_store, server) = start();
    // Whichever of them gets the first sequence is told 2, and another has that already.
    let proxy = selective_proxy(server.port, "\"seq\":1}", Tamper::Rewrite(":1}", ":2}"), 0);
    let error = error_of(bench("js-many-clients --connections 4 --warmup 0 --duration 50ms --server").arg(proxy));
    assert!(error.contains("a sequence of its own") || error.contains("publish 2 was not acknowledged"), "{error}");
}

#[test]
fn a_run_ends_when_its_store_is_full() {
    let (_store, server) = start();
    let report =
        json_of(bench("js-publish --in-flight 50 --store-max 197kB --warmup 1h --duration 1h").args(server.flags()));
    // 1,000 messages fit, of which the warm-up takes a quarter and the rest of a few reads.
    let case = first_case(&report);
    assert!((1..750).contains(&case["runs"][0]["delivered"].as_u64().unwrap()), "{case}");
    assert!(case["warnings"].as_array().unwrap().contains(&"cut_short".into()), "{case}");
}

#[test]
fn consuming_counts_each_stored_message_once() {
    let (store, server) = start();
    let overlapping = path_in(&store, "overlapping.toml");
    fs::write(&overlapping, "kind = \"js-consume\"\nbatch = 700\npulls = 3\n").unwrap();
    for (scenario, count) in [("js-consume", 2500), ("js-consume", 1), (overlapping.as_str(), 5000)] {
        let report = json_of(bench(&format!("--messages {count}")).arg(scenario).args(server.flags()));
        assert_eq!(first_case(&report)["runs"][0]["delivered"], count, "{scenario}");
    }
    let shared = "js-consume --messages 301 --streams 2 --connections 2 --queue-members 2 --slow-workers 1 -H A:1";
    assert_eq!(first_case(&json_of(bench(shared).args(server.flags())))["runs"][0]["delivered"], 602);
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn a_bad_ack_a_lost_message_or_a_wrong_count_fails_the_run() {
    let (_store, server) = start();
    let (publish, consume) = ("js-publish --in-flight 20 --warmup 0 --duration 100ms", "js-consume --messages 20");
    let (ack, delivery) = (".000000", " $JS.ACK.");
    for (args, marker, tamper, at, expected) in [
        (publish, ack, Tamper::Drop, 4, "publish 5 was not acknowledged as it should be"),
        (publish, ack, Tamper::Duplicate, 4, "the acknowledgement of publish 5 came in its place"),
        (publish, ack, Tamper::Rewrite(":5", ":6"), 4, "publish 5 was not acknowledged as it should be: it answered"),
        (publish, ack, Tamper::Damage, 4, "cannot be read"),
        (consume, ack, Tamper::Drop, 19, "publish 20 was not acknowledged before the timeout"),
        (consume, "\"messages\":20", Tamper::Rewrite("ges\":20", "ges\":19"), 0, "the stream holds 19 messages"),
        (consume, "\"data\"", Tamper::Rewrite("Li4uLi4u", "Li4uLi8u"), 0, "message 20 arrived with the wrong payload"),
        (consume, delivery, Tamper::Drop, 4, "message 5 was lost or reordered"),
        (consume, delivery, Tamper::Drop, 19, "message 20 was lost"),
        (consume, delivery, Tamper::Duplicate, 19, "message 20 was duplicated"),
        (consume, delivery, Tamper::Damage, 4, "message 5 arrived with the wrong payload"),
        // The acknowledgement then goes to a stream that does not exist.
        (consume, delivery, Tamper::Rewrite(".bench-", ".other-"), 4, "ack floor stays at 4"),
        ("js-dedup --warmup 0 --duration 10ms", "\"duplicate\"", Tamper::Rewrite("dupl", "repl"), 0, "its duplicate"),
    ] {
        let proxy = selective_proxy(server.port, marker, tamper, at);
        let error = error_of(bench(args).args(["--timeout", "3s", "--server", &proxy]));
        assert!(error.contains(expected), "{args}, {tamper:?} at {at}: {error}");
    }
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn an_interrupted_run_deletes_its_stream() {
    let (_store, server) = start();
    let run = bench("js-one-default --duration 1m").args(server.flags()).stderr(Stdio::piped()).spawn().unwrap();
    first_payload(&server, "SUB bench.> 1\r\n");
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    assert_eq!(run.wait_with_output().unwrap().stderr, b"corelay bench: interrupted\n");
    assert_eq!(stream_count(&server), 0);
}

#[test]
fn compare_restarts_servers_probes_the_disk_and_removes_the_stores() {
    let (_turn, directory) = (take_turn(), tempfile::tempdir().unwrap());
    let (restart, out) = (path_in(&directory, "restart.toml"), path_in(&directory, "an \"out\""));
    fs::write(&restart, "kind = \"js-restart\"\nmessages = 3000\n[target]\nrestart = 1e6\n").unwrap();
    let mut command = bench("compare js-fsync js-one --runs 1 --warmup 0 --duration 100ms --store-max 50MB");
    let report =
        json_of(command.args([&restart, "--server", &server_binary(), "--peer", &server_binary(), "--out", &out]));

    for scenario in report["scenarios"].as_array().unwrap() {
        assert_eq!(scenario["cases"].as_array().unwrap().len(), 2, "{scenario}");
    }
    let restarted = &report["scenarios"][2];
    assert!(restarted["cases"][0]["restart_ns"]["median"].as_f64().unwrap() > 0.0);
    assert_eq!(
        (&restarted["verdicts"][0]["figure"], &restarted["verdicts"][0]["met"]),
        (&"restart".into(), &true.into())
    );
    assert!(report["store"]["sync_latency"]["count"].as_u64().unwrap() > 0);
    assert!(report["store"]["write_bytes_per_s"]["median"].as_f64().unwrap() > 0.0);

    let page = fs::read_to_string(format!("{out}/report.html")).unwrap();
    assert!(["JetStream throughput", "JetStream restart", "own limits"].iter().all(|title| page.contains(title)));
    assert!(names_in(&out).iter().all(|name| !name.starts_with("store-")));
}

#[test]
fn a_server_that_loses_its_stream_in_a_restart_fails_the_run() {
    let (_turn, directory) = (take_turn(), tempfile::tempdir().unwrap());
    let (wrapper, stores) = (path_in(&directory, "forgetful"), path_in(&directory, "stores"));
    let script =
        "#!/bin/sh\n[ \"$1\" = -v ] || set -- \"$1\" \"$2\" \"$3\" \"$4\" -js -sd \"$6.$$\"\nexec \"$REAL\" \"$@\"\n";
    fs::write(&wrapper, script).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = bench("compare js-restart --messages 10 --runs 1 --no-baselines --timeout 3s");
    let output =
        command.args(["--server", &wrapper, "--store-dir", &stores]).env("REAL", server_binary()).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && errors.contains("after the restart") && errors.contains("(10059)"), "{errors}");
    assert_eq!(names_in(&stores), [""; 0]);
}

#[test]
fn what_a_jetstream_scenario_cannot_do_is_one_line() {
    let plain = mock("INFO {}\r\nPONG\r\nPONG\r\n");
    for (args, expected) in [
        ("js-publish", "JetStream is not enabled there"),
        ("js-restart", "needs `corelay bench compare`"),
        ("js-consume --in-flight 5", "--in-flight does not apply"),
        ("js-restart --connections 5", "--connections does not apply"),
        ("js-consume --rate 5", "--rate does not apply"),
        ("js-many-streams --connections 5", "one for each stream"),
        ("js-publish-latency --rate 10M", "store_max must hold the"),
        ("js-consume --messages 100M", "fit in `store_max`"),
    ] {
        let error = error_of(bench(args).args(["--server", &plain]));
        assert!(error.contains(expected), "{args}: {error}");
    }
    let configured = format!("{} --config=mine.conf", shlex::try_quote(&server_binary()).unwrap());
    assert!(error_of(bench("compare js-one --server").arg(configured)).contains("cannot have --config=mine.conf"));
}
