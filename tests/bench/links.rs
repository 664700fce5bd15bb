//! The rig on servers that are joined by a route or a leaf link.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::first_case;
use crate::support::{Server, bench, error_of, json_of, mock, path_in, reserved_port, server_binary, take_turn};

const BRIEFLY: &str = "--warmup 0 --duration 200ms";

fn write_config(directory: &TempDir, name: &str, text: &str) -> String {
    let path = path_in(directory, name);
    fs::write(&path, text).unwrap();
    path
}

/// Servers that also have `settings`. The routes may not be up yet, since the rig must wait for them.
fn cluster(size: usize, settings: &str) -> Vec<Server> {
    let (directory, (_reservation, seed_port)) = (tempfile::tempdir().unwrap(), reserved_port());
    let block = |port: &str, routes: &str| {
        format!("{settings}\ncluster {{ name: test, listen: \"127.0.0.1:{port}\", routes: [{routes}] }}\n")
    };
    let seed = write_config(&directory, "seed", &block(&seed_port.to_string(), ""));
    let other = write_config(&directory, "other", &block("-1", &format!("\"nats://127.0.0.1:{seed_port}\"")));
    let mut servers = vec![Server::start_with(&["-c", &seed])];
    for _ in 1..size {
        servers.push(servers[0].start_beside(&["-c", &other]));
    }
    servers
}

fn run_on(servers: &[Server], args: &str) -> Value {
    json_of(bench(args).args(servers.iter().flat_map(Server::flags)))
}

/// Ids count up, so two of them show how many clients connected in between.
fn next_client_id(server: &Server) -> u64 {
    let mut client = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    client.write_all(b"CONNECT {}\r\n").unwrap();
    let info = BufReader::new(client).lines().next().unwrap().unwrap();
    serde_json::from_str::<Value>(info.strip_prefix("INFO ").unwrap()).unwrap()["client_id"].as_u64().unwrap()
}

#[test]
fn no_message_is_sent_before_the_other_server_knows_the_subscriptions() {
    let servers = cluster(2, "");
    for args in ["route-subjects", "route", "route-reqrep --connections 20", "mixed", "churn --subjects 1000"] {
        let report = run_on(&servers, &format!("{args} {BRIEFLY}"));
        assert_eq!(first_case(&report)["runs"].as_array().unwrap().len(), 1, "{args}");
    }
    let timed = run_on(&servers, &format!("quiet --rate 1000 --subjects 20000 {BRIEFLY}"));
    assert_eq!(first_case(&timed)["latency"]["count"], 200);
}

#[test]
fn subscribers_are_dealt_out_to_all_servers_but_the_first() {
    let servers = cluster(3, "");
    // Routes take ids too, so they must all be up before the count begins.
    run_on(&servers, &format!("quiet --rate 100 {BRIEFLY}"));
    let before: Vec<_> = servers.iter().map(next_client_id).collect();
    let report = run_on(&servers, &format!("quiet --rate 100 --subscribers 200 {BRIEFLY}"));
    assert_eq!(first_case(&report)["latency"]["count"], 20 * 200);
    let added: Vec<_> = servers.iter().zip(before).map(|(server, before)| next_client_id(server) - before).collect();
    // The rest are the rig's probes and surveys.
    assert!(added[0] < 50 && added[1..].iter().all(|count| (100..150).contains(count)), "{added:?}");
}

#[test]
fn the_memory_of_several_processes_is_summed() {
    let servers = cluster(2, "");
    let urls = format!("127.0.0.1:{},127.0.0.1:{}", servers[0].port, servers[1].port);
    let peak_of = |measured: &[Server]| {
        let pids = measured.iter().map(|server| server.flags()[1].clone());
        let report = json_of(bench(&format!("quiet --rate 100 -s {urls} {BRIEFLY}")).args(pids));
        first_case(&report)["runs"][0]["peak_bytes"].as_f64().unwrap()
    };
    let apart = peak_of(&servers[..1]) + peak_of(&servers[1..]);
    let together = peak_of(&servers);
    assert!(together > 0.9 * apart, "{together} against {apart}");
}

#[test]
fn the_window_holds_across_the_link_so_that_a_slow_subscriber_is_not_cut_off() {
    let servers = cluster(2, "max_payload: 64KB, max_pending: 1MB");
    let args = "route --size 16KiB --window 256KiB --slow-workers 1 --work-time 1ms --warmup 0 --duration 500ms";
    assert!(first_case(&run_on(&servers, args))["runs"][0]["delivered"].as_u64().unwrap() > 0);
}

#[test]
fn compare_starts_a_linked_pair_of_each_binary_and_leaves_nothing_behind() {
    let (_turn, directory, binary) = (take_turn(), tempfile::tempdir().unwrap(), server_binary());
    let mut command = bench(&format!("compare links --runs 1 --no-baselines {BRIEFLY}"));
    command.args(["--server", &format!("a: {binary:?}"), "--peer", &format!("b: {binary:?}")]);
    let report = json_of(command.current_dir(&directory));
    let expected = [("route", 5.0), ("route-subjects", 5.0), ("route-reqrep", 4.0), ("leaf", 5.0)];
    for (index, (name, target)) in expected.into_iter().enumerate() {
        let scenario = &report["scenarios"][index];
        let verdict = &scenario["verdicts"][0];
        assert!(scenario["name"] == name && verdict["target"] == target, "{name}: {verdict}");
        assert!(verdict["measured"].is_number() && verdict["peer"].is_number(), "{name}: {verdict}");
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn compare_adds_a_link_to_scenarios_with_tls_and_permissions() {
    let (_turn, directory) = (take_turn(), tempfile::tempdir().unwrap());
    for args in ["medium-tls medium-permissions --link route", "medium-tls reqrep-latency --link leaf"] {
        let mut command = bench(&format!("compare {args} --runs 1 --no-baselines {BRIEFLY}"));
        let report = json_of(command.args(["--server", &server_binary()]).current_dir(&directory));
        assert!(args.ends_with(report["scenarios"][1]["settings"]["link"].as_str().unwrap()));
    }
}

#[test]
fn servers_that_are_not_two_or_not_linked_are_refused() {
    let first = Server::start();
    let second = first.start_beside(&[]);
    let ([url, pid], [other_url, _]) = (first.flags(), second.flags());
    for (args, expected) in [
        (format!("route {url} {other_url} --timeout 1s"), "are the servers linked?"),
        (format!("route {url} {url}"), "are the same server"),
        (format!("route {url}"), "it needs two linked servers"),
        (format!("route {url} {other_url} {pid} {pid}"), "is named twice"),
        (format!("js-publish {url} {other_url}"), "take several servers"),
        (format!("quiet --explain {url} {other_url}"), "--explain cannot follow"),
    ] {
        let error = error_of(&mut bench(&args));
        assert!(error.contains(expected), "{args}: {error}");
    }
    let output = bench(&format!("compare route {url}")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("the rig links only servers that it started"));
}

#[test]
fn a_comma_in_a_login_is_not_taken_for_the_end_of_a_url() {
    let error = error_of(&mut bench(&format!("small --server nats://ann:s3,cret@{}", mock(""))));
    assert!(error.contains("%2C") && !error.contains("s3") && !error.contains("cret"), "{error}");
}
