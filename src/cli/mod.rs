//! Flags and subcommands.
//!
//! The exit status is 0 for success and 1 for any error, which is printed on standard error, one line per problem.

mod flags;
mod go_style;

use std::ffi::OsString;
use std::io::{self, Write};
mod bench;

use std::process::ExitCode;

use crate::config::System;
use crate::server;
use flags::Action;

/// Runs the `corelay` command.
pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    // A subcommand is told by `arguments[0]` here, before the rest is read in Go's style.
    serve(arguments)
}

fn serve(arguments: Vec<OsString>) -> ExitCode {
    match flags::parse(arguments, &System) {
        Ok(Action::Run(config)) => server::run(&config),
        Ok(Action::Print(text)) => match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => report(&error.to_string(), ExitCode::FAILURE),
            _ => ExitCode::SUCCESS,
        },
        Ok(Action::Checked(path)) => {
            report(&format!("configuration file {} is valid", path.display()), ExitCode::SUCCESS)
        }
        Err(problems) => report(&problems, ExitCode::FAILURE),
    }
}

fn report(lines: &str, status: ExitCode) -> ExitCode {
    for line in lines.lines() {
        // With standard error gone, the status is all that is left to say it.
        let _ = writeln!(io::stderr(), "corelay: {line}");
    }
    status
    let mut args = std::env::args_os().skip(1);
    match args.next() {
        Some(command) if command == "bench" => bench::main(args),
        _ => ExitCode::SUCCESS,
    }
}
