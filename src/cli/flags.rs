//! The broker's flags, and what a command line asks for.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Command, value_parser};

use super::go_style;
use crate::config::{CIPHER_SUITES, CURVES, Config, Loader, Source};

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Run(Box<Config>),
    /// Help or the version, for standard output.
    Print(String),
    /// `-t` found this file valid, and these settings in it.
    Checked(PathBuf, Box<Config>),
    /// The value of `--signal`.
    Signal(String),
}

const SERVER: &str = "Server";
const JETSTREAM: &str = "JetStream";
const CLUSTER: &str = "Cluster";
const LOGIN: &str = "Authentication";
const TLS: &str = "TLS";
const LOGGING: &str = "Logging";
const RUNTIME: &str = "Threads and I/O";
const GENERAL: &str = "General";

const AFTER_HELP: &str = "\
-DV is -D and -V together; -VV and -DVV also trace the system account.
One dash works like two, and a value follows a space or '=': -port=4222. Turn a switch off with '=false': -T=false.
Flags override CORELAY_* variables, which override the file.";

const TLS_HELP: &str = "\
--tlscert and --tlskey switch TLS on. A config file has more settings, in a tls block:

  tls {
    cert_file: server.pem
    key_file: server.key
    ca_file: clients-ca.pem    # who signs clients' certificates
    verify: true               # clients must show one
    verify_and_map: true       # and it names their user
    min_version: \"1.3\"
    handshake_first: auto
  }
";

/// The flags that stand for config keys, with those keys. They apply in this order, so `-DV` beats `-D=false`.
#[rustfmt::skip]
fn settings() -> Vec<(Arg, &'static [&'static str])> {
    let server = |name, value_name| valued(name, value_name).help_heading(SERVER);
    let runtime = |name, value_name| valued(name, value_name).help_heading(RUNTIME);
    let logging = |flag: Arg| flag.help_heading(LOGGING);
    let login = |name, value_name| valued(name, value_name).help_heading(LOGIN);
    let tls = |flag: Arg| flag.help_heading(TLS);
    let cluster = |flag: Arg| flag.help_heading(CLUSTER);
    let hidden = |name| valued(name, "VALUE").hide(true);
    vec![
        (server("addr", "HOST").short('a').visible_alias("net")
            .help("Address to listen on [default: localhost, or 0.0.0.0 with a config file or a login]"),
            &["host"]),
        (server("port", "PORT").short('p').help("Port to listen on; -1 takes a free one [default: 4222]"), &["port"]),
        (server("name", "NAME").short('n').visible_alias("server_name").help("Server name [default: its id]"),
            &["server_name"]),
        (server("pid", "FILE").short('P').help("Write the process id to this file"), &["pid_file"]),
        (server("client_advertise", "HOST[:PORT]").help("Address that clients are told"), &["client_advertise"]),
        (server("unix_socket", "PATH").help("Also listen on this Unix socket [env: CORELAY_UNIX_SOCKET]"),
            &["unix_socket"]),
        (server("http_port", "PORT").short('m').help("Serve monitoring over HTTP on this port"), &["http_port"]),
        (server("https_port", "PORT").visible_alias("ms").help("The same over HTTPS"), &["https_port"]),
        (server("ports_file_dir", "DIR").help("Write the listeners' addresses to a file here"), &["ports_file_dir"]),
        (login("user", "NAME").help("The user that clients must be"), &["user"]),
        (login("pass", "PASSWORD").help("That user's password, or its bcrypt hash"), &["pass"]),
        (login("auth", "TOKEN").help("The token that clients must give, or its bcrypt hash"), &["auth"]),
        (tls(valued("tlscert", "FILE")).help("The server's certificate, which switches TLS on"), &["tlscert"]),
        (tls(valued("tlskey", "FILE")).help("Its private key"), &["tlskey"]),
        (tls(valued("tlscacert", "FILE")).help("The authorities that sign clients' certificates"), &["tlscacert"]),
        (tls(switch("tlsverify")).help("Clients must show a certificate"), &["tlsverify"]),
        (tls(switch("tls")).help("Require TLS; with =false, do without the file's tls block"), &["tls"]),
        (switch("jetstream").visible_alias("js").help_heading(JETSTREAM).help("Store streams and run consumers"),
            &["jetstream"]),
        (valued("store_dir", "DIR").visible_alias("sd").help_heading(JETSTREAM).help("Directory for file streams"),
            &["store_dir"]),
        (cluster(valued("cluster", "URL")).visible_alias("cluster_listen")
            .help("Listen for routes here, like nats://0.0.0.0:6222"), &["cluster"]),
        (cluster(valued("routes", "URLS")).help("Servers to connect to, with commas between them"), &["routes"]),
        (cluster(valued("cluster_name", "NAME")).help("The cluster's name"), &["cluster_name"]),
        (cluster(valued("cluster_advertise", "HOST[:PORT]")).help("Address that other servers are told"),
            &["cluster_advertise"]),
        (cluster(switch("no_advertise")).help("Do not tell clients of the other servers"), &["no_advertise"]),
        (cluster(valued("connect_retries", "N")).help("Further attempts to reach a discovered server [default: 0]"),
            &["connect_retries"]),
        (logging(valued("log", "FILE")).short('l').help("Append to this file, not standard error"), &["log_file"]),
        (logging(valued("log_size_limit", "BYTES")).help("Begin a new file at this size"), &["log_size_limit"]),
        (logging(switch("syslog")).short('s').help("Log to the local syslog"), &["syslog"]),
        (logging(valued("remote_syslog", "URL")).short('r').help("Log to this syslog, like udp://localhost:514"),
            &["remote_syslog"]),
        (logging(valued("log_format", "FORMAT")).help("text or json [default: text] [env: CORELAY_LOG_FORMAT]"),
            &["log_format"]),
        (logging(switch("debug")).short('D').help("Log connections as they come and go"), &["debug"]),
        (logging(switch("trace")).short('V').help("Log every operation"), &["trace"]),
        (switch("DV").hide(true), &["debug", "trace"]),
        (switch("DVV").hide(true), &["debug", "trace_verbose"]),
        (switch("VV").hide(true), &["trace_verbose"]),
        (logging(switch("logtime")).short('T').help("Start lines with the time [default: true]"), &["logtime"]),
        (logging(switch("logtime_utc")).help("Give that time in UTC"), &["logtime_utc"]),
        (logging(valued("max_traced_msg_len", "BYTES")).help("Trace this much of a message [default: all]"),
            &["max_traced_msg_len"]),
        (runtime("shards", "N").help("Shards to run [default: one per CPU] [env: CORELAY_SHARDS]"), &["shards"]),
        (runtime("cpus", "LIST").help("CPUs to pin shards to, like 0-3,8 [env: CORELAY_CPUS]"), &["cpus"]),
        (runtime("io", "DRIVER").help("auto, uring or epoll [default: auto] [env: CORELAY_IO]"), &["io"]),
        (runtime("spin", "DURATION").help("Polling before sleep, like 200us; 0 for none [env: CORELAY_SPIN]"),
            &["spin"]),
        (runtime("read_budget", "BYTES")
            .help("Read from one connection in a turn [default: 512KB] [env: CORELAY_READ_BUDGET]"), &["read_budget"]),
        (runtime("l1_size", "N").help("Subjects that a shard caches, or off [default: 16384] [env: CORELAY_L1_SIZE]"),
            &["l1_size"]),
        (runtime("generation_stripes", "N")
            .help("Counters that invalidate those caches [default: 256] [env: CORELAY_GENERATION_STRIPES]"),
            &["generation_stripes"]),
        (runtime("latency_sampling", "N")
            .help("Time one message in N, all, auto or off [default: auto] [env: CORELAY_LATENCY_SAMPLING]"),
            &["latency_sampling"]),
        (hidden("profile"), &["prof_port"]),
    ]
}

fn valued(name: &'static str, value_name: &'static str) -> Arg {
    Arg::new(name).long(name).value_name(value_name).value_parser(value_parser!(OsString))
}

fn switch(name: &'static str) -> Arg {
    valued(name, "BOOL").num_args(0..=1).require_equals(true).default_missing_value("true")
}

pub(super) fn command() -> Command {
    let general = |name, short| Arg::new(name).long(name).short(short).action(ArgAction::SetTrue).help_heading(GENERAL);
    let signal = valued("signal", "SIGNAL[=PID]").visible_alias("sl").help_heading(GENERAL);
    Command::new("corelay")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .override_usage("corelay [FLAGS]\n       corelay bench --help\n       corelay dissect FILE\n       corelay store check DIR\n       corelay completions SHELL")
        .after_help(AFTER_HELP)
        .no_binary_name(true)
        .disable_help_flag(true)
        .args_override_self(true)
        .arg(valued("config", "FILE").short('c').help_heading(GENERAL).help("Config file in nats-server's format"))
        .arg(general("test", 't').help("Check the configuration and exit"))
        .arg(signal.help("Tell a running broker to reload, reopen, ldm, term, quit or stop"))
        .arg(general("version", 'v').help("Print the version"))
        .arg(general("help", 'h').help("Print this help"))
        .arg(general("help_tls", 'h').short(None).help("Print help on TLS"))
        .args(settings().into_iter().map(|(flag, _)| flag))
}

/// Reads the command line and all that it points to, afresh on each call, as a reload needs. An error has one line per problem.
pub(super) fn parse(arguments: Vec<OsString>, source: &dyn Source) -> Result<Action, String> {
    let mut command = command();
    command.build();
    let go_style::Rewritten { flags, spellings, word } = go_style::rewrite(&command, arguments)?;
    let matches = command.try_get_matches_from_mut(flags).map_err(|error| {
        error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })?;
    let asks_for = |name| matches.get_flag(name) || word.as_ref().is_some_and(|word| word.eq_ignore_ascii_case(name));
    if asks_for("version") {
        return Ok(Action::Print(format!("corelay: v{}\n", env!("CARGO_PKG_VERSION"))));
    } else if asks_for("help") {
        return Ok(Action::Print(command.render_help().to_string()));
    } else if matches.get_flag("help_tls") {
        let (suites, curves) = (CIPHER_SUITES.join("\n  "), CURVES.join("\n  "));
        return Ok(Action::Print(format!(
            "{TLS_HELP}\ncipher_suites:\n  {suites}\n\ncurve_preferences:\n  {curves}\n"
        )));
    } else if word.is_some() && ["pass", "auth"].iter().any(|&secret| spellings.contains_key(secret)) {
        return Err("an argument is not a flag; a password or token with spaces needs quotes".into());
    } else if word.as_ref().is_some_and(|word| word.as_encoded_bytes().contains(&b'@')) {
        return Err("an argument is not a flag; a list of URLs takes commas and no spaces".into());
    } else if let Some(word) = word {
        let is_boolean = word.eq_ignore_ascii_case("true") || word.eq_ignore_ascii_case("false");
        let hint = if is_boolean { "a switch takes its value after '=', as in -D=false" } else { "-h lists the flags" };
        return Err(format!("unknown command {word:?}; {hint}"));
    }

    let given = |id: &str| Some((spellings.get(id)?, matches.get_one::<OsString>(id)?.clone()));
    if let Some((_, signal)) = given("signal").filter(|(_, signal)| !signal.is_empty()) {
        return Ok(Action::Signal(signal.to_string_lossy().into()));
    }
    let file = given("config").filter(|(_, path)| !path.is_empty()).map(|(_, path)| PathBuf::from(path));
    let mut loader = Loader::new(source);
    if let Some(path) = &file {
        loader.read_file(path);
    }
    loader.read_environment();
    for (flag, keys) in settings() {
        if let Some((spelling, text)) = given(flag.get_id().as_str()) {
            keys.iter().for_each(|key| loader.set_flag(spelling, key, text.clone()));
        }
    }
    let config = loader.finish().map_err(|error| error.to_string())?;
    if matches.get_flag("test") {
        return Ok(Action::Checked(file.ok_or("-t checks a config file; name one with -c")?, Box::new(config)));
    }
    Ok(Action::Run(Box::new(config)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;
    use std::time::Duration;

    use super::*;
    use crate::config::{IoMode, Memory, Secret};

    fn parse_line(line: &str, source: &Memory) -> Result<Action, String> {
        parse(line.split_whitespace().map(OsString::from).collect(), source)
    }

    fn config_with(line: &str, source: &Memory) -> Config {
        match parse_line(line, source) {
            Ok(Action::Run(config)) => *config,
            other => panic!("{line}: {other:?}"),
        }
    }

    fn config(line: &str) -> Config {
        config_with(line, &Memory::default())
    }

    fn error(line: &str) -> String {
        parse_line(line, &Memory::default()).unwrap_err()
    }

    #[test]
    fn every_go_spelling_of_a_flag_works_and_the_last_wins() {
        for line in ["-p 7", "--p 7", "-p=7", "-port 7", "-port=7", "--port 7", "--port=7", "-p 1 --port 7", "-p 7 --"]
        {
            assert_eq!(config(line).port, 7, "{line}");
        }
        assert_eq!(config("-p -1").port, 0);
        assert_eq!(config("-n -D").server_name.as_deref(), Some("-D"));
        assert_eq!(config("-server_name=a=b").server_name.as_deref(), Some("a=b"));
        assert_eq!(config(""), Config::default());
    }

    #[test]
    fn each_flag_reaches_its_setting() {
        let mut expected = Config { host: "::1".into(), pid_file: Some("p".into()), ..Config::default() };
        expected.client_advertise = Some(("h".into(), Some(9)));
        expected.logging.file = Some("l".into());
        (expected.logging.logtime, expected.logging.logtime_utc) = (false, true);
        expected.logging.max_traced_msg_len = Some(5);
        (expected.runtime.shards, expected.runtime.cpus) = (Some(3), Some(vec![0, 1, 8]));
        (expected.runtime.io, expected.runtime.spin) = (IoMode::Epoll, Some(Duration::ZERO));
        let line = "-net ::1 -P p --client_advertise h:9 -l l -T=false --logtime_utc --max_traced_msg_len 5 \
                    --shards 3 --cpus 0-1,8 --io epoll --spin 0";
        assert_eq!(config(line), expected);
    }

    #[test]
    fn only_a_broker_with_no_file_no_address_and_no_login_keeps_to_loopback() {
        let plain = || Memory::default().with_file("f", "").with_file("g", "host: 10.0.0.1");
        let image = plain().with_variable("CORELAY_DEFAULT_HOST", "::");
        for (line, host, host_in_image) in [
            ("", "localhost", "::"),
            ("-js -p 7 -m 8 --auth= --tlscert f --tlskey f", "localhost", "::"),
            ("-a 127.0.0.1", "127.0.0.1", "127.0.0.1"),
            ("-c g", "10.0.0.1", "10.0.0.1"),
            ("-c f", "0.0.0.0", "0.0.0.0"),
            ("--auth t", "0.0.0.0", "0.0.0.0"),
            ("--user u --pass p", "0.0.0.0", "0.0.0.0"),
            ("--tlsverify --tlscert f --tlskey f", "0.0.0.0", "0.0.0.0"),
        ] {
            assert_eq!(config_with(line, &plain()).host, host, "{line}");
            assert_eq!(config_with(line, &image).host, host_in_image, "{line}");
        }
    }

    #[test]
    fn debug_and_trace_are_independent_switches() {
        for (line, expected) in [
            ("-D", (true, false)),
            ("-V", (false, true)),
            ("-VV", (false, true)),
            ("-DV", (true, true)),
            ("--DVV", (true, true)),
            ("-D -debug=0", (false, false)),
            ("-DV -D=false", (true, true)),
        ] {
            let logging = config(line).logging;
            assert_eq!((logging.debug, logging.trace), expected, "{line}");
        }
    }

    #[test]
    fn flags_override_the_environment_which_overrides_the_file() {
        let source = Memory::default()
            .with_file("f", "debug: true, listen: h:1, corelay { shards: 1, io: epoll, spin: 1ms, cpus: 5 }")
            .with_variable("CORELAY_SHARDS", "2")
            .with_variable("CORELAY_IO", "uring")
            .with_variable("CORELAY_CPUS", "");
        let config = config_with("--shards 3 -D=false -p 2 -c f", &source);
        assert_eq!((config.host.as_str(), config.port, config.logging.debug), ("h", 2, false));
        assert_eq!((config.runtime.shards, config.runtime.io), (Some(3), IoMode::Uring));
        assert_eq!((config.runtime.spin, config.runtime.cpus), (Some(Duration::from_millis(1)), Some(vec![5])));
    }

    #[test]
    fn jetstream_flags_override_only_their_part_of_the_block() {
        let source = Memory::default().with_file("f", "jetstream { enabled: false, store_dir: a, max_mem: 7 }");
        let jetstream = config_with("-c f -js -sd b", &source).jetstream.unwrap();
        assert_eq!((jetstream.store_dir, jetstream.max_memory_store), (Some("b".into()), Some(7)));
        assert_eq!(config("--jetstream --store_dir=b"), config("-js -sd b"));
        assert_eq!(config_with("-c f -js=false", &Memory::default().with_file("f", "jetstream {}")).jetstream, None);
    }

    #[test]
    fn an_error_names_the_flag_or_variable() {
        assert_eq!(error("-p x"), "flag -p: expected a whole number, found \"x\"");
        assert_eq!(error("-DV=maybe"), "flag -DV: expected true or false, found \"maybe\"");
        assert_eq!(error("--shards 0"), "flag --shards: shards: 0 is not between 1 and 256");
        assert_eq!(error("-port"), "flag -port needs a value");
        assert_eq!(error("--prot=1"), "unknown flag \"--prot\"; did you mean \"port\"?");
        assert_eq!(error("-x"), "unknown flag \"-x\"; -h lists them");
        assert_eq!(error("-t"), "-t checks a config file; name one with -c");
        assert!(error("-D false").contains("-D=false"));
        assert!(error("--spin 200").starts_with("flag --spin: \"200\" is not a duration"));
        let problem = parse_line("", &Memory::default().with_variable("CORELAY_IO", "kqueue")).unwrap_err();
        assert_eq!(problem, "environment variable CORELAY_IO: expected auto, uring or epoll, found \"kqueue\"");
    }

    #[test]
    fn empty_flags_ask_for_nothing_and_profiling_has_no_effect() {
        assert_eq!(config("--tls=false --tlsverify=false -m 0 --routes= --cluster="), Config::default());
        assert_eq!(config("--profile 6060").warnings, ["These settings have no effect in corelay: --profile"]);
    }

    #[test]
    fn cluster_flags_override_the_block() {
        let source = Memory::default().with_file("f", "cluster { name: a, port: 1, routes: [x], pool_size: 5 }");
        let line = "-c f --cluster_listen nats://u:p@h:-1 --cluster_name b --routes nats://y:2,nats://z:3 \
                    --cluster_advertise o:4 --no_advertise --connect_retries 6";
        let links = config_with(line, &source).links;
        let (cluster, name) = (links.cluster.unwrap(), links.cluster_name.unwrap());
        assert_eq!(Vec::from_iter(cluster.routes.iter().map(ToString::to_string)), ["y:2", "z:3"]);
        assert_eq!((name.as_str(), cluster.pool_size, cluster.retries.connect_retries), ("b", Some(5), 6));
        let listener = cluster.listener;
        assert_eq!((listener.host.as_str(), listener.port, listener.users[0].name.as_str()), ("h", 0, "u"));
        assert_eq!((listener.advertise, listener.no_advertise), (Some(("o".into(), Some(4))), true));
        assert_eq!(config_with("-c f --cluster=", &source).links.cluster, None);
    }

    #[test]
    fn a_mistake_in_a_cluster_flag_is_named_without_its_login() {
        for (line, start) in [
            ("--routes nats://u:secret@h:1", "flag --routes: routes need a cluster port"),
            ("--cluster nats://secret@h:1", "flag --cluster: the URL's user needs a password"),
            ("--cluster nats://u:secret@h", "flag --cluster: expected a URL with a port"),
            ("--cluster nats://:1 -js", "flag --cluster: corelay does not support JetStream in a cluster"),
            ("--routes nats://h:1, nats://u:secret@h:2", "an argument is not a flag"),
        ] {
            let found = error(line);
            assert!(found.starts_with(start) && !found.contains("secret"), "{found}");
        }
    }

    #[test]
    fn login_flags_override_the_file_and_no_error_repeats_them() {
        let source = Memory::default().with_file("f", "authorization { user: a, password: b }");
        let login = config_with("-c f --pass 12", &source).access.login;
        assert_eq!(login.user, Some(("a".into(), Secret("12".into()))));
        assert_eq!(config("--auth t").access.login.token, Some(Secret("t".into())));
        assert_eq!(error("--pass secret"), "flag --pass: a password needs a user, or everybody would be let in");
        assert!(!error("--user u --pass my secret").contains("secret\""));
    }

    #[test]
    fn tls_flags_override_only_their_part_of_the_block() {
        let source = Memory::default().with_file("f", "tls { cert_file: a, key_file: b, ca_file: c, verify: true }");
        let tls = config_with("-c f --tlscert d --tlskey e", &source).listeners.tls.unwrap();
        assert_eq!(
            (tls.certificates, tls.ca_file, tls.verify),
            (vec![("d".into(), "e".into())], Some("c".into()), true)
        );
        assert!(!config_with("-c f --tlsverify=false", &source).listeners.tls.unwrap().verify);
        assert_eq!(config_with("-c f --tls=false --tlscert d", &source).listeners.tls, None);
        for flag in ["--tls", "--tlsverify", "--tlscert=a", "--tlscacert=a"] {
            assert!(error(flag).ends_with(": TLS needs both --tlscert and --tlskey"), "{flag}");
        }
        let monitoring = config("-ms -1 --tlscert a --tlskey b").listeners.monitoring;
        assert_eq!((monitoring.port, monitoring.is_secure), (Some(0), true));
        assert!(error("-ms 1").starts_with("flag -ms: HTTPS needs"));
    }

    #[test]
    fn a_signal_is_sent_without_reading_the_file() {
        let action = parse_line("-c missing -sl reload=7", &Memory::default());
        assert_eq!(action, Ok(Action::Signal("reload=7".into())));
    }

    #[test]
    fn the_compatibility_page_lists_every_flag() {
        // The published crate has no docs directory.
        let Ok(page) = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/compatibility.md"))
        else {
            return;
        };
        for flag in command().get_arguments() {
            let names = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).map(String::from);
            for name in names.chain(flag.get_short().map(String::from)) {
                assert!(page.contains(&format!("`-{name}`")) || page.contains(&format!("`--{name}`")), "{name}");
            }
        }
    }

    #[test]
    fn a_path_need_not_be_utf8() {
        let path = OsString::from_vec(b"caf\xe9".to_vec());
        let Ok(Action::Run(config)) = parse(vec!["-l".into(), path.clone()], &Memory::default()) else { panic!() };
        assert_eq!(config.logging.file, Some(path.into()));
    }
}
