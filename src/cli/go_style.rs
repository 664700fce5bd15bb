//! Rewrites a command line in the style of Go's `flag` package into one that clap reads the same way.
//!
//! In Go, one dash and two mean the same, letters are never bundled, a flag's value is the next argument whatever it
//! looks like, a switch takes a value only after `=`, and the first argument that is not a flag ends the flags.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Command};

use crate::config::did_you_mean;

#[derive(Default)]
pub(super) struct Rewritten {
    /// Each as `--name` or `--name=value`.
    pub flags: Vec<OsString>,
    /// How each flag was last typed, by its id, for messages.
    pub spellings: HashMap<String, String>,
    /// The first argument that is not a flag.
    pub word: Option<OsString>,
}

pub(super) fn rewrite(command: &Command, arguments: Vec<OsString>) -> Result<Rewritten, String> {
    let mut rewritten = Rewritten::default();
    let mut arguments = arguments.into_iter();
    while let Some(argument) = arguments.next() {
        let bytes = argument.as_bytes();
        if bytes == b"--" {
            rewritten.word = arguments.next();
            break;
        } else if bytes.len() < 2 || bytes[0] != b'-' {
            rewritten.word = Some(argument);
            break;
        }
        let mut parts = bytes.splitn(2, |&byte| byte == b'=');
        let spelling = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let name = spelling.strip_prefix("--").unwrap_or(&spelling[1..]);
        let Some(flag) = command.get_arguments().find(|flag| is_named(flag, name)) else {
            let hint = did_you_mean(name, command.get_arguments().flat_map(long_names));
            return Err(format!(
                "unknown flag {spelling:?}{}",
                if hint.is_empty() { "; -h lists them" } else { &hint }
            ));
        };
        let mut value = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
        if value.is_none() && flag.get_action().takes_values() && !flag.is_require_equals_set() {
            value = Some(arguments.next().ok_or_else(|| format!("flag {spelling} needs a value"))?);
        }
        let mut long = OsString::from(format!("--{}", flag.get_id()));
        if let Some(value) = value {
            long.extend([OsStr::new("="), &value]);
        }
        rewritten.flags.push(long);
        rewritten.spellings.insert(flag.get_id().to_string(), spelling.into());
    }
    Ok(rewritten)
}

fn long_names(flag: &Arg) -> impl Iterator<Item = &str> {
    flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default())
}

fn is_named(flag: &Arg, name: &str) -> bool {
    flag.get_short().is_some_and(|short| name.chars().eq([short])) || long_names(flag).any(|long| long == name)
}
