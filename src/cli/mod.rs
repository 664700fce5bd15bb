//! Flags and subcommands.
//!
//! The exit status is 0 for success and 1 for any error, which is printed on standard error, one line per problem.
//! `store check` keeps 1 for damage, and exits with 2 when it cannot check.

mod bench;
mod flags;
mod go_style;
mod read_only_disk;
mod store;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use crate::config::{Config, System};
use crate::server;
use crate::transport::Transports;
use flags::Action;

/// Runs the `corelay` command.
pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    match arguments.split_first() {
        Some((command, rest)) if command == "bench" => bench::main(rest.to_vec()),
        Some((command, rest)) if command == "store" => store::main(rest.to_vec()),
        _ => serve(arguments),
    }
}

fn serve(arguments: Vec<OsString>) -> ExitCode {
    match flags::parse(arguments, &System) {
        Ok(Action::Run(config)) => server::run(&config),
        Ok(Action::Print(text)) => match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => report(&error.to_string(), ExitCode::FAILURE),
            _ => ExitCode::SUCCESS,
        },
        Ok(Action::Checked(path, config)) => finish_check(&path, &config),
        Ok(Action::Signal(_)) => report("signalling another process is not available", ExitCode::FAILURE),
        Err(problems) => report(&problems, ExitCode::FAILURE),
    }
}

/// Certificates and keys are part of what `-t` checks.
fn finish_check(path: &Path, config: &Config) -> ExitCode {
    if let Err(problem) = Transports::load(config) {
        return report(&format!("{}: {problem}", path.display()), ExitCode::FAILURE);
    }
    let warnings: String = config.warnings.iter().map(|line| format!("warning: {line}\n")).collect();
    report(&format!("{warnings}configuration file {} is valid", path.display()), ExitCode::SUCCESS)
}

fn report(lines: &str, status: ExitCode) -> ExitCode {
    for line in lines.lines() {
        // With standard error gone, the status is all that is left to say it.
        let _ = writeln!(io::stderr(), "corelay: {line}");
    }
    status
}
