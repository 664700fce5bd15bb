//! `scripts/cluster`, run as a user would, on ports of its own.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::first_case;
use crate::support::{bench, json_of, server_binary, take_turn};

/// For clients, routes and monitoring.
const PORT_COUNT: u16 = 9;

/// The first of enough free ports in a row. They lie below those that the kernel hands out, so they stay free.
fn free_ports() -> u16 {
    let are_free =
        |&first: &u16| (first..first + PORT_COUNT).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    std::iter::repeat_with(|| fastrand::u16(20_000..30_000)).find(are_free).unwrap()
}

fn script(first_port: u16) -> Command {
    // Tests that run in the background inherit an ignored SIGINT, which a script cannot trap.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster")]);
    for (flag, offset) in [("--port", 0), ("--cluster-port", 3), ("--http-port", 6)] {
        command.args([flag, &(first_port + offset).to_string()]);
    }
    command.env("SERVER_BIN", server_binary());
    command
}

/// The script in a process group of its own, as a terminal would start it.
struct Job(Child);

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
            let _ = self.0.wait();
        }
    }
}

/// The addresses that have a listener on the port, in the kernel's hexadecimal.
fn listeners_on(port: u16) -> Vec<String> {
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening = rows.filter(|fields| fields[3] == "0A");
    listening.filter_map(|fields| fields[1].strip_suffix(&format!(":{port:04X}")).map(String::from)).collect()
}

#[test]
fn three_servers_mesh_on_loopback_and_a_signal_stops_them_all() {
    let _turn = take_turn();
    let ctrl_c = |script| kill_process_group(script, Signal::INT);
    let terminate = |script| kill_process(script, Signal::TERM);
    for stop in [ctrl_c, terminate] {
        let port = free_ports();
        let mut job = Job(script(port).stdout(Stdio::piped()).process_group(0).spawn().unwrap());
        let mut lines = BufReader::new(job.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut shown: Vec<_> = lines.by_ref().take_while(|line| !line.contains("Ctrl-C")).collect();
        let pids: Vec<_> = shown.iter().filter_map(|line| Some(line.split_once("  pid ")?.1.to_owned())).collect();
        assert_eq!(pids.len(), 3, "{shown:#?}");
        for port in port..port + PORT_COUNT {
            assert_eq!(listeners_on(port), ["0100007F"], "port {port}");
        }

        let suggested = shown.iter().find_map(|line| line.strip_prefix("  corelay bench ")).unwrap();
        let report = json_of(&mut bench(&format!("{suggested} --rate 1000 --warmup 0 --duration 100ms")));
        assert_eq!(first_case(&report)["latency"]["count"], 100);

        stop(Pid::from_child(&job.0)).unwrap();
        shown.extend(lines);
        assert!(job.0.wait().unwrap().success());
        assert!(pids.iter().all(|pid| !Path::new("/proc").join(pid).exists()));
        for name in ["[n1] ", "[n2] ", "[n3] "] {
            assert!(shown.iter().any(|line| line.starts_with(name) && line.contains("Server is ready")), "{shown:#?}");
        }
    }
}

#[test]
fn a_taken_port_a_bad_flag_or_a_server_that_ends_is_reported() {
    let port = free_ports();
    let refusal = |command: &mut Command| {
        let output = command.output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal(script(port).args(["--port", "65534"])).contains("--port takes a port"));
    assert!(refusal(script(port).arg(format!("--http-port={}", port + 1))).contains("both take port"));
    assert!(refusal(script(port).env("SERVER_BIN", "/bin/false")).contains("a server ended"));
    let _taken = TcpListener::bind(("127.0.0.1", port + 4)).unwrap();
    assert!(refusal(&mut script(port)).contains("is in use; choose others with --cluster-port"));
}
