//! A stream's settings that rename subjects: on the way in, and for a republish.

use serde::{Deserialize, Serialize};

use crate::jetstream::api::json::is_zero;
use crate::jetstream::api::names;
use crate::subject::{self, Transform, TransformError};

/// An empty `src` stands for every subject, and an empty `dest` renames nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SubjectTransform {
    pub src: String,
    pub dest: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Republish {
    #[serde(skip_serializing_if = "is_zero")]
    pub src: String,
    pub dest: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub headers_only: bool,
}

impl Republish {
    pub fn transform(&self) -> SubjectTransform {
        SubjectTransform { src: self.src.clone(), dest: self.dest.clone() }
    }
}

impl SubjectTransform {
    pub fn filter(&self) -> &str {
        if self.src.is_empty() { ">" } else { &self.src }
    }

    /// The error is the cause as nats-server words it.
    pub fn check_source(&self) -> Result<(), String> {
        if names::is_valid_filter(self.filter()) { Ok(()) } else { Err(format!("invalid subject {}", self.src)) }
    }

    pub fn check_destination(&self) -> Result<(), String> {
        if self.dest.is_empty() {
            return Ok(());
        }
        let at = |cause: &str, number: usize| {
            format!("invalid mapping destination: {cause} in {}", self.dest.split('.').nth(number - 1).unwrap_or(""))
        };
        Transform::new(self.filter(), &self.dest).map(drop).map_err(|error| match error {
            TransformError::Subject => "invalid mapping destination: invalid transform".into(),
            TransformError::Star | TransformError::Rest | TransformError::Irreversible => "invalid subject".into(),
            TransformError::Function(number) => at("unknown function", number),
            TransformError::Arguments(number) => at("function argument is invalid or in the wrong format", number),
            TransformError::Wildcard(number) => at("wildcard index out of range", number),
        })
    }

    /// `None` if it renames nothing, or fails its checks.
    pub fn compile(&self) -> Option<Renaming> {
        let transform = Transform::new(self.filter(), &self.dest).ok()?;
        Some(Renaming { filter: self.filter().as_bytes().into(), transform })
    }
}

#[derive(Debug, Clone)]
pub struct Renaming {
    filter: Box<[u8]>,
    transform: Transform,
}

impl Renaming {
    #[inline]
    pub fn matches(&self, subject: &[u8]) -> bool {
        subject::filter_matches(&self.filter, subject) && subject::is_valid_literal(subject)
    }

    /// Replaces `out` with the new name. Returns false if the subject does not match, or would become invalid.
    #[inline]
    pub fn apply(&self, subject: &[u8], rng: &mut fastrand::Rng, out: &mut Vec<u8>) -> bool {
        out.clear();
        if !self.matches(subject) {
            return false;
        }
        self.transform.apply(subject, rng, out);
        subject::is_valid_literal(out)
    }
}
