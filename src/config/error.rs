//! What is wrong with a configuration, and where.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Problems that one error spells out; the rest are only counted.
const PROBLEMS_MAX: usize = 1000;
/// Characters of the user's text that a message repeats.
const QUOTED_CHARS_MAX: usize = 80;

/// Why a configuration was refused. It displays as one line per problem, each naming its place and cause.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    problems: Vec<Problem>,
    unlisted: usize,
}

impl ConfigError {
    pub(super) fn check(mut problems: Vec<Problem>) -> Result<(), Self> {
        let unlisted = problems.len().saturating_sub(PROBLEMS_MAX);
        problems.truncate(PROBLEMS_MAX);
        if problems.is_empty() { Ok(()) } else { Err(Self { problems, unlisted }) }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, problem) in self.problems.iter().enumerate() {
            write!(f, "{}{problem}", if index == 0 { "" } else { "\n" })?;
        }
        if self.unlisted > 0 {
            write!(f, "\nand {} more problems", self.unlisted)?;
        }
        Ok(())
    }
}

impl std::error::Error for ConfigError {}

/// Where a setting was given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Origin {
    /// In code, or nowhere.
    Unknown,
    File(Arc<Path>),
    Line(Arc<Path>, usize),
    Variable(&'static str),
    /// With its dashes, as it was typed.
    Flag(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Problem {
    pub origin: Origin,
    pub cause: String,
}

impl Origin {
    pub fn problem(&self, cause: impl Into<String>) -> Problem {
        Problem { origin: self.clone(), cause: cause.into() }
    }

    /// A problem with `key`. A flag or a variable is its own name for it.
    pub fn about(&self, key: &str, cause: &str) -> Problem {
        match self {
            Self::Flag(_) | Self::Variable(_) => self.problem(cause),
            _ => self.problem(format!("{key}: {cause}")),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match &self.origin {
            Origin::Unknown => String::new(),
            Origin::File(path) => format!("{}: ", path.display()),
            Origin::Line(path, line) => format!("{}:{line}: ", path.display()),
            Origin::Variable(name) => format!("environment variable {name}: "),
            Origin::Flag(name) => format!("flag {name}: "),
        };
        // File names may hold line breaks, and a problem is one line.
        place
            .chars()
            .chain(self.cause.chars())
            .try_for_each(|c| if c.is_control() { write!(f, "{}", c.escape_debug()) } else { write!(f, "{c}") })
    }
}

/// The user's text as a message shows it: in quotes, with invisible characters spelled out, and not too long.
pub(super) fn quote(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS_MAX) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
