//! The values that a configuration holds, and their conversion to what a setting needs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use super::error::{Origin, quote};
use super::settings::access::Secret;
use super::settings::validate::DURATION_MAX;
use super::units;

/// A value. Members are shared, so a variable costs the same however often it is used.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Value {
    Bool(bool),
    Integer(i64),
    /// An integer with a size suffix: multiplied out, and as it was written, since `2m` is also a duration.
    Size(i64, String),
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
            Self::Integer(value) | Self::Size(value, _) => Some(*value),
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

    /// A string; an empty one means none.
    pub fn name(&self) -> Result<Option<String>, String> {
        self.text().map(|text| (!text.is_empty()).then(|| text.into()))
    }

    /// A string that no message may repeat.
    pub fn secret(&self) -> Result<Secret, String> {
        let hint =
            if matches!(self, Self::Array(_) | Self::Map(_) | Self::Argument(_)) { "" } else { "; put it in quotes" };
        self.text().map(|text| Secret(text.into())).map_err(|_| self.wrong_kind("a string") + hint)
    }

    /// The meaning of one of some words, in any letter case.
    pub fn choice<T: Copy>(&self, words: &[(&str, T)]) -> Result<T, String> {
        let given = self.text().unwrap_or_default().trim();
        words.iter().find(|(word, _)| word.eq_ignore_ascii_case(given)).map(|&(_, action)| action).ok_or_else(|| {
            let words: Vec<&str> = words.iter().map(|&(word, _)| word).collect();
            let (last, others) = words.split_last().expect("there is a choice");
            self.mismatch(&format!("{} or {last}", others.join(", ")))
        })
    }

    /// From `least` to 100, as `25` or `25%`.
    pub fn percent(&self, least: u8) -> Result<u8, String> {
        let percent = match self {
            Self::Text(text) => text.strip_suffix('%').unwrap_or(text).parse().ok(),
            _ => self.count().ok(),
        };
        percent
            .filter(|percent| (least..=100).contains(percent))
            .ok_or_else(|| self.mismatch(&format!("{least} to 100%")))
    }

    pub fn map(&self) -> Result<&[Entry], String> {
        if let Self::Map(entries) = self { Ok(entries) } else { Err(self.wrong_kind("a map")) }
    }

    pub fn array(&self) -> Result<&[Rc<Self>], String> {
        if let Self::Array(members) = self { Ok(members) } else { Err(self.wrong_kind("an array")) }
    }

    pub fn array_of_texts(&self) -> Result<Vec<String>, String> {
        self.array()?.iter().map(|member| member.text().map(Into::into)).collect()
    }

    /// One string, or an array of them.
    pub fn texts(&self) -> Result<Vec<&str>, String> {
        match self {
            Self::Array(members) => members.iter().map(|member| member.text()).collect(),
            _ => Ok(vec![self.text()?]),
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
            Self::Size(_, word) => units::duration(word),
            Self::Text(_) | Self::Argument(_) => units::duration(self.text()?),
            _ => Err(self.mismatch("a duration like \"10s\"")),
        }
    }

    /// The same within ten years, or `None` for 0.
    pub fn timeout(&self) -> Result<Option<Duration>, String> {
        match self.duration()? {
            time if time > DURATION_MAX => Err(format!("{time:?} is more than ten years")),
            time => Ok((!time.is_zero()).then_some(time)),
        }
    }

    /// A duration within ten years, for the keys that take no bare number.
    pub fn duration_with_unit(&self) -> Result<Duration, String> {
        match self {
            Self::Integer(_) | Self::Float(_) => Err(self.mismatch("a duration with a unit, like \"10s\"")),
            _ => self.timeout().map(Option::unwrap_or_default),
        }
    }

    /// The same, or `None` for a negative one.
    pub fn signed_duration(&self) -> Result<Option<Duration>, String> {
        let word = if let Self::Size(_, word) = self { Some(word.as_str()) } else { self.text().ok() };
        match word.and_then(|word| word.strip_prefix('-')) {
            Some(magnitude) => units::duration(magnitude).map(|time| time.is_zero().then_some(time)),
            None => self.duration_with_unit().map(Some),
        }
    }

    /// Says what is wrong without the value, for where a password may stand by design or by mistake.
    fn wrong_kind(&self, expected: &str) -> String {
        let found = match self {
            Self::Bool(_) => "a boolean",
            Self::Integer(_) | Self::Size(..) | Self::Float(_) => "a number",
            Self::Date(_) => "a date",
            Self::Text(_) => "a string",
            Self::Array(_) => "an array",
            Self::Map(_) => "a map",
            Self::Argument(_) => "bytes that are not UTF-8",
        };
        format!("expected {expected}, found {found}")
    }

    pub fn mismatch(&self, expected: &str) -> String {
        let found = match self {
            Self::Bool(value) => format!("the boolean {value}"),
            Self::Integer(value) | Self::Size(value, _) => format!("the number {value}"),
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
