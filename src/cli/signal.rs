//! `--signal`: finds the broker that is meant, and signals it. It never signals a process group, and never guesses
//! between several brokers.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use crate::base::text::Text;

const COMMANDS: [(&str, Signal); 6] = [
    ("stop", Signal::KILL),
    ("quit", Signal::INT),
    ("term", Signal::TERM),
    ("reload", Signal::HUP),
    ("reopen", Signal::USR1),
    ("ldm", Signal::USR2),
];
const PID_FILE_BYTES_MAX: u64 = 4096;

/// Carries out `COMMAND[=PID | =PID_FILE | =PREFIX*]`. An error has one line per problem.
pub(super) fn send(request: &str) -> Result<(), String> {
    let (signal, pids) = resolve(request, Path::new("/proc"))?;
    let failures = pids.into_iter().filter_map(|pid| {
        let error = kill_process(Pid::from_raw(pid).expect("it is above zero"), signal).err()?;
        Some(format!("cannot signal process {pid}: {error}"))
    });
    let failures: Vec<_> = failures.collect();
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}

fn resolve(request: &str, proc: &Path) -> Result<(Signal, Vec<i32>), String> {
    let (command, target) = request.split_once('=').unwrap_or((request, ""));
    let Some(&(_, signal)) = COMMANDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(command)) else {
        return Err(format!("unknown signal {command:?}; use one of {}", COMMANDS.map(|(name, _)| name).join(", ")));
    };
    let prefix = target.strip_suffix('*').filter(|prefix| prefix.bytes().all(|byte| byte.is_ascii_digit()));
    if request.ends_with('=') {
        return Err(format!("invalid pid: nothing follows {request:?}"));
    } else if prefix.is_none() && !target.is_empty() {
        return Ok((signal, vec![named_pid(target, proc)?]));
    }
    let mut pids = brokers(proc)?;
    pids.retain(|pid| pid.to_string().starts_with(prefix.unwrap_or("")));
    match pids.len() {
        0 => Err("no corelay processes running".into()),
        2.. if prefix.is_none() => {
            Err(format!("multiple corelay processes running, {pids:?}; name one with {command}=PID"))
        }
        _ => Ok((signal, pids)),
    }
}

fn named_pid(target: &str, proc: &Path) -> Result<i32, String> {
    let parse = |text: &str| text.trim().parse().ok().filter(|&pid: &i32| pid > 0);
    if let Some(pid) = parse(target) {
        return Ok(pid);
    }
    let text = Text::read(target, PID_FILE_BYTES_MAX)
        .map_err(|error| format!("invalid pid: {target:?} is neither a process id nor a pid file: {error}"))?;
    let pid = parse(&text.lossy()).ok_or_else(|| format!("invalid pid: the file {target:?} holds no process id"))?;
    // The file outlives its broker, and the id may have gone to another program since.
    if fs::read(proc.join(format!("{pid}/comm"))).is_ok() && !brokers(proc)?.contains(&pid) {
        return Err(format!("the pid file {target:?} is stale: process {pid} is no broker"));
    }
    Ok(pid)
}

/// The other processes that serve clients, under this program's name or as `corelay`.
fn brokers(proc: &Path) -> Result<Vec<i32>, String> {
    let own_name = fs::read(proc.join("self/comm")).ok();
    let is_broker = |directory: &Path| {
        let name = fs::read(directory.join("comm")).ok();
        let is_ours = name.as_ref().is_some_and(|name| name == b"corelay\n" || Some(name) == own_name.as_ref());
        is_ours && fs::read(directory.join("cmdline")).is_ok_and(|line| serves(&line))
    };
    let entries = fs::read_dir(proc).map_err(|error| format!("cannot list processes, so give a pid: {error}"))?;
    let found = entries.flatten().filter_map(|entry| {
        entry.file_name().to_str()?.parse().ok().filter(|&pid| pid > 0 && is_broker(&entry.path()))
    });
    let mut pids: Vec<i32> = found.collect();
    pids.sort_unstable();
    Ok(pids)
}

/// A process that has ended has no command line. This process is left out for its `--signal`.
fn serves(command_line: &[u8]) -> bool {
    let words: Vec<_> = command_line.split(|&byte| byte == 0).skip(1).map(String::from_utf8_lossy).collect();
    let is_signal = |word: &str| {
        word.starts_with('-') && matches!(word.trim_start_matches('-').split('=').next(), Some("signal" | "sl"))
    };
    words.first().is_some_and(|word| !super::SUBCOMMANDS.contains(&&**word))
        && !words.iter().any(|word| is_signal(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(own_name: &str, processes: &[(&str, &str, &str)]) -> tempfile::TempDir {
        let proc = tempfile::tempdir().unwrap();
        for (pid, name, arguments) in processes.iter().chain(&[("self", own_name, "x -sl reload ")]) {
            let directory = proc.path().join(pid);
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join("comm"), format!("{name}\n")).unwrap();
            fs::write(directory.join("cmdline"), arguments.replace(' ', "\0")).unwrap();
        }
        proc
    }

    #[test]
    fn a_stale_pid_file_or_an_empty_variable_signals_nobody() {
        let proc = machine("corelay", &[("7", "sleep", "sleep 9 "), ("8", "corelay", "corelay -js ")]);
        let through_file = |pid: &str| {
            let file = proc.path().join("pid");
            fs::write(&file, pid).unwrap();
            resolve(&format!("stop={}", file.display()), proc.path()).map(|(_, pids)| pids)
        };
        assert_eq!(through_file("8"), Ok(vec![8]));
        assert!(through_file("7").unwrap_err().contains("stale"));
        assert!(resolve("stop=", proc.path()).is_err());
    }

    #[test]
    fn the_one_broker_is_found_among_tools_strangers_and_the_dead() {
        let mut processes = vec![
            ("10", "corelay", "corelay bench small "),
            ("11", "corelay", "corelay --signal=reload "),
            ("12", "corelay", ""),
            ("13", "corelay-notes", "corelay-notes "),
            ("14", "nats-server", "nats-server -c x "),
        ];
        let found = |own, processes: &[_]| resolve("Reload", machine(own, processes).path());
        assert_eq!(found("corelay", &processes), Err("no corelay processes running".into()));
        assert_eq!(found("nats-server", &processes), Ok((Signal::HUP, vec![14])));
        processes.push(("15", "corelay", "/bin/corelay "));
        assert_eq!(found("corelay", &processes), Ok((Signal::HUP, vec![15])));
    }

    #[test]
    fn several_brokers_need_a_pid_or_a_star() {
        let proc = machine("corelay", &["21", "22", "31"].map(|pid| (pid, "corelay", "corelay -js ")));
        let pids = |request| resolve(request, proc.path()).map(|(_, pids)| pids);
        assert!(pids("ldm").unwrap_err().contains("[21, 22, 31]"));
        assert_eq!((pids("ldm=*"), pids("ldm=2*")), (Ok(vec![21, 22, 31]), Ok(vec![21, 22])));
        assert!(pids("ldm=4*").is_err());
    }

    #[test]
    fn a_pid_is_above_zero_and_may_be_in_a_file() {
        let (proc, file) =
            (machine("corelay", &[("21", "corelay", "corelay ")]), tempfile::NamedTempFile::new().unwrap());
        let from_file = |text| {
            fs::write(&file, text).unwrap();
            resolve(&format!("stop={}", file.path().display()), proc.path())
        };
        assert_eq!(from_file("\u{feff}77\r\n"), Ok((Signal::KILL, vec![77])));
        for text in ["", "0", "-1", "*"] {
            assert!(from_file(text).unwrap_err().starts_with("invalid pid"), "{text}");
        }
        for request in ["stop=0", "stop=-1", "stop=4294967295", "halt=5"] {
            assert!(resolve(request, proc.path()).is_err(), "{request}");
        }
    }
}
