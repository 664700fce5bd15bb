//! `corelay completions`: prints a script that completes flags and subcommands in a shell.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use super::{flags, print, store};

/// Prints a completion script for a shell
#[derive(Parser)]
#[command(name = "completions", no_binary_name = true, bin_name = "corelay completions")]
struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(super) fn main(arguments: Vec<OsString>) -> ExitCode {
    let Completions { shell } = Completions::parse_from(arguments);
    let serve = flags::command();
    // The generators offer hidden flags too, and those are refused or only other spellings.
    let offered = serve.get_arguments().filter(|flag| !flag.is_hide_set()).cloned();
    let subcommands = [
        #[cfg(feature = "tools")]
        super::bench::command(),
        #[cfg(feature = "tools")]
        super::dissect::command(),
        store::command(),
        Completions::command(),
    ];
    let mut command = clap::Command::new("corelay")
        .disable_help_flag(true)
        .disable_help_subcommand(true)
        .args(offered)
        .subcommands(subcommands);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "corelay", &mut script);
    print(&script)
}
