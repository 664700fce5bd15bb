//! Flags and subcommands.

use std::process::ExitCode;

/// Runs the `corelay` command.
pub fn main() -> ExitCode {
    ExitCode::SUCCESS
}
