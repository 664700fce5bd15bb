//! Flags and subcommands.
//!
//! The exit status is 0 for success and 1 for any error, which is printed on standard error, one line per problem.
//! `store check` and `store repair` keep 1 for damage, and `store import` for what it left behind. Each exits with 2 when
//! it cannot work.

#[cfg(feature = "tools")]
mod bench;
mod completions;
#[cfg(feature = "tools")]
mod dissect;
mod flags;
mod go_style;
#[cfg(feature = "tools")]
mod import;
mod read_only_disk;
mod repair;
mod signal;
mod store;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use crate::config::{Config, System};
use crate::server;
use crate::transport::Transports;
use flags::Action;

const SUBCOMMANDS: [&str; 4] = ["bench", "dissect", "store", "completions"];

/// Runs the `corelay` command.
pub fn main() -> ExitCode {
    crate::driver::survive_file_size_limit();
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    match arguments.split_first() {
        #[cfg(feature = "tools")]
        Some((command, rest)) if command == "bench" => bench::main(rest.to_vec()),
        #[cfg(feature = "tools")]
        Some((command, rest)) if command == "dissect" => dissect::main(rest.to_vec()),
        Some((command, rest)) if command == "store" => store::main(rest.to_vec()),
        Some((command, rest)) if command == "completions" => completions::main(rest.to_vec()),
        #[cfg(not(feature = "tools"))]
        Some((command, _)) if command == "bench" || command == "dissect" => report(
            &format!("this build lacks `{}`; build with the feature `tools`", command.display()),
            ExitCode::FAILURE,
        ),
        _ => serve(arguments),
    }
}

fn serve(arguments: Vec<OsString>) -> ExitCode {
    let reread = || match flags::parse(arguments.clone(), &System)? {
        Action::Run(config) => Ok(*config),
        _ => unreachable!("the flags alone decide on the action"),
    };
    match flags::parse(arguments.clone(), &System) {
        Ok(Action::Run(config)) => server::run(&config, &reread),
        Ok(Action::Print(text)) => print(text.as_bytes()),
        Ok(Action::Checked(path, config)) => finish_check(&path, &config),
        Ok(Action::Signal(request)) => {
            signal::send(&request).map_or_else(|problems| report(&problems, ExitCode::FAILURE), |()| ExitCode::SUCCESS)
        }
        Err(problems) => report(&problems, ExitCode::FAILURE),
    }
}

/// Certificates and keys are part of what `-t` checks.
fn finish_check(path: &Path, config: &Config) -> ExitCode {
    if let Err(problem) = Transports::check(config) {
        return report(&format!("{}: {problem}", path.display()), ExitCode::FAILURE);
    }
    let warnings: String = config.warnings.iter().map(|line| format!("warning: {line}\n")).collect();
    report(&format!("{warnings}configuration file {} is valid", path.display()), ExitCode::SUCCESS)
}

fn print(text: &[u8]) -> ExitCode {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => report(&error.to_string(), ExitCode::FAILURE),
        _ => ExitCode::SUCCESS,
    }
}

fn report(lines: &str, status: ExitCode) -> ExitCode {
    for line in lines.lines() {
        // With standard error gone, the status is all that is left to say it.
        let _ = writeln!(io::stderr(), "corelay: {line}");
    }
    status
}
