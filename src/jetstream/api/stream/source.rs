//! What a stream says of a stream that it copies, its origin: in its config, and in its info.

use serde::{Deserialize, Serialize};

use crate::jetstream::api::errors::ApiError;
use crate::jetstream::api::json::is_zero;
use crate::jetstream::api::time::GivenTime;
use crate::jetstream::api::{StreamConfig, SubjectTransform};

/// A stream's `mirror`, or one of its `sources`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    pub name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub opt_start_seq: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub opt_start_time: Option<GivenTime>,
    #[serde(skip_serializing_if = "is_zero")]
    pub filter_subject: String,
    /// Their sources are its filters.
    #[serde(skip_serializing_if = "is_zero")]
    pub subject_transforms: Vec<SubjectTransform>,
    #[serde(skip_serializing_if = "is_zero")]
    pub external: Option<External>,
    #[serde(skip_serializing_if = "is_zero")]
    pub consumer: Option<NamedConsumer>,
}

/// The way to an origin in another account or domain.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct External {
    /// Takes the place of `$JS.API`.
    pub api: String,
    /// What the deliver subject starts with.
    pub deliver: String,
}

/// A consumer that the user has made on the origin.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NamedConsumer {
    #[serde(skip_serializing_if = "is_zero")]
    pub name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub deliver_subject: String,
}

/// An empty filter or destination stands for every subject.
pub(in crate::jetstream::api) fn or_everything(filter: &str) -> &str {
    if filter.is_empty() { ">" } else { filter }
}

impl Source {
    /// There is at least one.
    pub fn filters(&self) -> impl Iterator<Item = &str> + Clone {
        let single = self.subject_transforms.is_empty().then_some(&self.filter_subject);
        single.into_iter().chain(self.subject_transforms.iter().map(|it| &it.src)).map(|it| or_everything(it))
    }
}

impl StreamConfig {
    /// Its mirror, or its sources.
    pub fn origins(&self) -> &[Source] {
        if self.mirror.is_some() { self.mirror.as_slice() } else { &self.sources }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct SourceInfo {
    pub name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub external: Option<External>,
    /// Messages that are yet to be copied.
    pub lag: u64,
    /// The origin's sequence of the last message that a source has copied.
    #[serde(skip_serializing_if = "is_zero")]
    pub seq: u64,
    /// Nanoseconds since the origin was last heard, or -1 if it never was.
    pub active: i64,
    #[serde(skip_serializing_if = "is_zero")]
    pub error: Option<ApiError>,
    #[serde(skip_serializing_if = "is_zero")]
    pub filter_subject: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub subject_transforms: Vec<SubjectTransform>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct OriginsInfo {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<SourceInfo>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<SourceInfo>,
}
