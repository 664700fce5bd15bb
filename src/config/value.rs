//! The values that a configuration holds, and their conversion to what a setting needs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use super::error::{Origin, quote};
use super::units;

/// A value. Members are shared, so a variable costs the same however often it is used.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Value {
    Bool(bool),
    Integer(i64),
    /// An integer that was written with a size suffix, already multiplied out.
    Size(i64),
    Float(f64),
    Date(jiff::Timestamp),
    Text(String),
    Array(Vec<Rc<Value>>),
    /// In the order written. A key that was repeated in the same letter case is there once, in its last place.
    Map(Vec<Entry>),
    /// The text of a flag or a `CORELAY_*` variable, which has whatever type its setting needs.
    Argument(OsString),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Entry {
    pub key: String,
    pub value: Rc<Value>,
    pub origin: Origin,
    /// Something refers to it as `$key`, so it need not be a setting.
    pub is_variable: bool,
}

impl Value {
    pub fn boolean(&self) -> Result<bool, String> {
        match self {
            Self::Bool(value) => Some(*value),
            Self::Argument(text) => text.to_str().and_then(units::switch),
            _ => None,
        }
        .ok_or_else(|| self.mismatch("true or false"))
    }

    pub fn integer(&self) -> Result<i64, String> {
        match self {
            Self::Integer(value) | Self::Size(value) => Some(*value),
            Self::Argument(text) => text.to_str().and_then(|text| text.trim().parse().ok()),
            _ => None,
        }
        .ok_or_else(|| match self {
            Self::Text(text) if text.starts_with(|c: char| c.is_ascii_digit()) => {
                self.mismatch("a whole number without quotes, like 4096 or 4KB")
            }
            _ => self.mismatch("a whole number"),
        })
    }

    pub fn count<T: TryFrom<i64>>(&self) -> Result<T, String> {
        let value = self.integer()?;
        T::try_from(value).map_err(|_| format!("{value} is {}", if value < 0 { "negative" } else { "too large" }))
    }

    pub fn text(&self) -> Result<&str, String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Argument(text) => text.to_str().ok_or_else(|| self.mismatch("UTF-8 text")),
            Self::Array(_) | Self::Map(_) => Err(self.mismatch("a string")),
            _ => Err(self.mismatch("a string") + "; put it in quotes"),
        }
    }

    /// A file's name; an empty one means no file.
    pub fn path(&self) -> Result<Option<PathBuf>, String> {
        let path = if let Self::Argument(text) = self { PathBuf::from(text) } else { self.text()?.into() };
        Ok((!path.as_os_str().is_empty()).then_some(path))
    }

    /// A duration with units, or a bare number of seconds.
    pub fn duration(&self) -> Result<Duration, String> {
        match self {
            Self::Integer(_) => self.count().map(Duration::from_secs),
            Self::Float(seconds) => Duration::try_from_secs_f64(*seconds).map_err(|_| self.mismatch("a duration")),
            // nats-server takes an unquoted 2m for two million seconds, which nobody means.
            Self::Size(value) => {
                Err(format!("without quotes this is the number {value}; write a duration in quotes, like \"2m\""))
            }
            Self::Text(_) | Self::Argument(_) => units::duration(self.text()?),
            _ => Err(self.mismatch("a duration like \"10s\"")),
        }
    }

    pub fn mismatch(&self, expected: &str) -> String {
        let found = match self {
            Self::Bool(value) => format!("the boolean {value}"),
            Self::Integer(value) | Self::Size(value) => format!("the number {value}"),
            Self::Float(value) => format!("the number {value:?}"),
            Self::Date(value) => format!("the date {value}"),
            Self::Text(text) => format!("the string {}", quote(text)),
            Self::Array(_) => "an array".into(),
            Self::Map(_) => "a map".into(),
            Self::Argument(text) => quote(&text.to_string_lossy()),
        };
        format!("expected {expected}, found {found}")
    }
}
