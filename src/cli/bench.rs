//! The flags of `corelay bench`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use crate::tools::bench::grid::Grid;
use crate::tools::bench::host::Cpus;
use crate::tools::bench::monitor::Monitor;
use crate::tools::bench::results::{RUNS_TRUSTED_MIN, Report};
use crate::tools::bench::scenario::{self, Overrides};
use crate::tools::bench::units::TimeSpan;
use crate::tools::bench::{BenchError, compare, report, single};
use crate::tools::client::{Credentials, ServerUrl, Tls};

const EXPLAINED_BY_DEFAULT: &str = "quiet";
const COMPARED_BY_DEFAULT: &str = "targets";

/// Measures any NATS server's throughput and latency, and verifies every message
#[derive(Parser)]
#[command(name = "corelay bench", no_binary_name = true, bin_name = "corelay bench")]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, arg_required_else_help = true)]
#[command(args_override_self = true)]
struct Bench {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Compare server binaries, running servers and saved results, in interleaved runs
    Compare(Box<CompareArgs>),
    /// List the built-in scenarios
    List,
    /// Print a built-in scenario's file, to start your own from
    Show {
        /// Its name, as `list` gives it
        scenario: String,
    },
    /// The baseline that `compare` starts
    #[command(hide = true)]
    Relay {
        #[arg(long)]
        port: u16,
        #[arg(long)]
        sinks: usize,
        #[arg(long)]
        spin: bool,
    },
}

#[derive(Args)]
struct RunArgs {
    /// A built-in scenario, or the path of a scenario file [default with --explain: quiet]
    #[arg(required_unless_present = "explain")]
    scenario: Option<String>,
    /// The server, as `nats://[USER:PASSWORD@ | TOKEN@ | SEED@]HOST[:PORT]`, or the same with `tls://`. Name linked
    /// servers with commas, or repeat the flag: publishers use the first, and subscribers the others
    #[arg(short, long = "server", value_name = "URL", default_value = "nats://127.0.0.1:4222")]
    servers: Vec<String>,
    /// The server's process id, to measure its CPU time and memory; those of several are summed
    #[arg(long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// The server's monitoring port, as `PORT` or `http://HOST[:PORT][/PATH]` [default: 8222 on the server's host]
    #[arg(long, value_name = "URL", requires = "explain")]
    monitor: Option<String>,
    /// Write each message's due, sent and received times as CSV
    #[arg(long, value_name = "FILE")]
    samples: Option<PathBuf>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Args)]
struct CompareArgs {
    /// Built-in scenarios, scenario files, or the groups targets, extras, core, jetstream, links and all [default:
    /// those of the first saved results, or else targets]
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<String>,
    /// A server to start, as `[LABEL:] [NAME=VALUE...] BINARY [ARGUMENT...]`; a running one, as `[LABEL:] URL`; or saved
    /// results, as `[LABEL:] FILE.json[#SERVER]` or the directory of an --out. Targets apply to the first
    #[arg(short, long = "server", value_name = "SERVER", required = true)]
    servers: Vec<String>,
    /// The server that ratios refer to, written in the same way
    #[arg(long, value_name = "SERVER")]
    peer: Option<String>,
    /// A running server's process id, to measure its CPU time and memory
    #[arg(long = "pid", value_name = "[LABEL=]PID")]
    pids: Vec<String>,
    /// Let one server run only some of the scenarios
    #[arg(long, value_name = "LABEL=SCENARIO,...")]
    only: Vec<String>,
    /// Run on each of these values, and on every combination with those of another --grid. SETTING is a scenario's, such
    /// as size, subscribers or streams, or corelay's: io, spin, shards, read_budget, l1_size, generation_stripes or
    /// latency_sampling
    #[arg(long, value_name = "SETTING=VALUE,...", conflicts_with = "check")]
    grid: Vec<String>,
    /// Runs of each server in each scenario
    #[arg(long, value_name = "N", default_value_t = NonZeroU16::new(RUNS_TRUSTED_MIN as u16).expect("not zero"))]
    runs: NonZeroU16,
    /// CPUs for the servers, such as 0-3 [default: the first available]
    #[arg(long, value_name = "CPUS")]
    server_cpus: Option<Cpus>,
    /// Where servers keep their files during a run; it should be on a disk [default: --out, or the current directory]
    #[arg(long, value_name = "DIR")]
    store_dir: Option<PathBuf>,
    /// Leave out the bare relay, the jitter probe and the disk probe
    #[arg(long)]
    no_baselines: bool,
    /// Exit with an error if a target is missed
    #[arg(long, requires = "peer")]
    check: bool,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Args)]
struct CommonArgs {
    /// Generator threads [default: one for each generator CPU, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// CPUs for the generator, such as 4-7 [default for compare: the last available]
    #[arg(long, value_name = "CPUS")]
    generator_cpus: Option<Cpus>,
    /// How long a server may stay silent before the run fails
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_timeout)]
    timeout: TimeSpan,
    /// Say where the slowest 1% spent their time, by joining each message's times with corelay's own
    #[arg(long)]
    explain: bool,
    /// Print the results as JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Write report.html, results.json, results.md and SVG plots into this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Write latencies as an HdrHistogram interval log [default for compare: latency.hlog in --out]
    #[arg(long, value_name = "FILE")]
    hdr_log: Option<PathBuf>,
    #[command(flatten)]
    login: LoginArgs,
    #[command(flatten)]
    overrides: Overrides,
}

/// The names are those of the `nats` tool.
#[derive(Args)]
#[command(next_help_heading = "Logging in")]
pub(super) struct LoginArgs {
    /// User name
    #[arg(long, value_name = "NAME", conflicts_with_all = ["token", "nkey"])]
    user: Option<String>,
    /// That user's password [default: $NATS_PASSWORD]
    #[arg(long, requires = "user", allow_hyphen_values = true)]
    password: Option<String>,
    /// Token
    #[arg(long, conflicts_with = "nkey", allow_hyphen_values = true)]
    token: Option<String>,
    /// File with a user's nkey seed
    #[arg(long, value_name = "FILE")]
    nkey: Option<PathBuf>,
    /// Use TLS, and trust the authorities in this PEM file instead of the system's
    #[arg(long, value_name = "FILE")]
    tlsca: Option<PathBuf>,
    /// Use TLS, and show this client certificate
    #[arg(long, value_name = "FILE", requires = "tlskey")]
    tlscert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "FILE", requires = "tlscert")]
    tlskey: Option<PathBuf>,
    /// Use TLS, and shake hands before the server's INFO
    #[arg(long)]
    tlsfirst: bool,
}

impl LoginArgs {
    pub(super) fn credentials(&self) -> Result<Option<Credentials>, BenchError> {
        Ok(match (&self.user, &self.token, &self.nkey) {
            (Some(user), ..) => {
                let password = self.password.clone().or_else(|| std::env::var("NATS_PASSWORD").ok());
                Some(Credentials::Password { user: user.clone(), password: password.unwrap_or_default() })
            }
            (_, Some(token), _) => Some(Credentials::token_or_seed(token.clone())),
            (.., Some(path)) => Some(Credentials::from_seed_file(path).map_err(BenchError::Input)?),
            _ => None,
        })
    }

    pub(super) fn tls(&self) -> Result<Tls, BenchError> {
        let identity = self.tlscert.as_deref().zip(self.tlskey.as_deref());
        Tls::load(self.tlsca.as_deref(), identity, self.tlsfirst).map_err(BenchError::Input)
    }
}

pub(super) fn parse_timeout(text: &str) -> Result<TimeSpan, String> {
    text.parse().and_then(|time: TimeSpan| if time.0 > 0 { Ok(time) } else { Err("it must be above zero".into()) })
}

pub(super) fn command() -> clap::Command {
    <Bench as clap::CommandFactory>::command().name("bench")
}

/// Runs `corelay bench`, given the arguments after `bench`.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let bench = Bench::parse_from(args);
    let done = match bench.command {
        None => run(bench.run),
        Some(Command::Compare(args)) => run_comparison(*args),
        Some(Command::List) => {
            print(&scenario::all().map(|s| format!("{:<20}{}\n", s.name, s.description)).collect::<String>())
        }
        Some(Command::Show { scenario }) => scenario::text(&scenario).and_then(print),
        Some(Command::Relay { port, sinks, spin }) => {
            compare::relay::run(port, sinks, spin).map_err(BenchError::system("relay"))
        }
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("corelay bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: RunArgs) -> Result<(), BenchError> {
    let common = &args.common;
    let scenario =
        common.overrides.apply(&scenario::load(args.scenario.as_deref().unwrap_or(EXPLAINED_BY_DEFAULT))?)?;
    let mut urls = parse_urls(&args.servers)?;
    if let Some(credentials) = common.login.credentials()? {
        urls.iter_mut().for_each(|url| url.credentials = credentials.clone());
    }
    let monitor = || Monitor::parse(args.monitor.as_deref(), &urls[0].host, common.timeout.duration());
    let options = single::Options {
        explain: common.explain.then(monitor).transpose().map_err(BenchError::Input)?,
        urls,
        tls: common.login.tls()?,
        pids: args.pids,
        threads: common.threads.map(usize::from).or(common.generator_cpus.as_ref().map(Cpus::count)).unwrap_or(1),
        generator_cpus: common.generator_cpus.clone(),
        timeout: common.timeout.duration(),
        samples: args.samples,
        hdr_log: common.hdr_log.clone(),
    };
    common.out.as_deref().map_or(Ok(()), report::prepare_directory)?;
    publish(&single::run(&scenario, &options)?, common)
}

/// Each text has one URL, or several with commas between them.
fn parse_urls(texts: &[String]) -> Result<Vec<ServerUrl>, BenchError> {
    // If the comma belongs to a login, the part before it would be looked up as a host, and shown in the error.
    let may_end_a_login = |part: &str| part.contains('@') && !part.contains("://");
    if texts.iter().any(|text| text.split(',').skip(1).any(may_end_a_login)) {
        return Err(BenchError::Input(
            "--server: write a comma in a login as %2C, and begin each URL that has a login with its scheme".into(),
        ));
    }
    texts.iter().flat_map(|text| text.split(',')).map(|text| Ok(text.parse()?)).collect()
}

fn run_comparison(args: CompareArgs) -> Result<(), BenchError> {
    let common = &args.common;
    let lineup = compare::Lineup::parse(&args.servers, args.peer.as_deref())?;
    let scenarios = if args.scenarios.is_empty() {
        lineup.saved_scenarios().map_or_else(|| scenario::select(&[COMPARED_BY_DEFAULT.into()]), Ok)?
    } else {
        scenario::select(&args.scenarios)?
    };
    let scenarios: Vec<_> = scenarios.iter().map(|s| common.overrides.apply_unchecked(s)).collect::<Result<_, _>>()?;
    let grid = Grid::parse(&args.grid)?;
    scenarios.iter().try_for_each(|scenario| grid.loads(scenario, &common.overrides).map(drop))?;
    let options = compare::Options {
        pids: args.pids,
        only: args.only,
        grid,
        overrides: common.overrides.clone(),
        explain: common.explain,
        runs: args.runs.get().into(),
        baselines: !args.no_baselines,
        server_cpus: args.server_cpus,
        generator_cpus: common.generator_cpus.clone(),
        threads: common.threads.map(usize::from),
        timeout: common.timeout.duration(),
        hdr_log: common.hdr_log.clone().or(common.out.as_ref().map(|directory| directory.join("latency.hlog"))),
        store_dir: args.store_dir.or(common.out.clone()).unwrap_or(".".into()),
        credentials: common.login.credentials()?.unwrap_or_default(),
        tls: common.login.tls()?,
    };
    common.out.as_deref().map_or(Ok(()), report::prepare_directory)?;
    let report = compare::run(&scenarios, lineup, &options)?;
    publish(&report, common)?;
    report.failure(args.check).map_or(Ok(()), |failure| Err(BenchError::Unmet(failure)))
}

fn publish(report: &Report, args: &CommonArgs) -> Result<(), BenchError> {
    let printed = print(&if args.json { report::json(report) } else { report::text(report) });
    if let Some(directory) = &args.out {
        report::write_directory(report, directory)?;
        eprintln!("The report is in {}", directory.join("report.html").display());
    }
    printed
}

fn print(text: &str) -> Result<(), BenchError> {
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(BenchError::system("print the results")),
    }
}
