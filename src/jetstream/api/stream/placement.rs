//! Where a stream asks to be. A single server takes a stream whose placement it fits.

use serde::{Deserialize, Serialize};

use crate::jetstream::api::errors::{ApiError, refuse_if};
use crate::jetstream::api::json::is_zero;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    #[serde(skip_serializing_if = "is_zero")]
    cluster: String,
    /// The server must have each, or must lack one that starts with `!`.
    #[serde(skip_serializing_if = "is_zero")]
    tags: Vec<String>,
    /// Only a request to move a leader may have it.
    #[serde(skip_serializing_if = "is_zero")]
    preferred: String,
}

impl Placement {
    pub(in crate::jetstream::api) fn check(&self) -> Result<(), ApiError> {
        refuse_if(!self.preferred.is_empty(), || {
            ApiError::invalid_config("preferred server not permitted in placement")
        })
    }

    /// `server_tags` are in lower case.
    pub fn check_fit(&self, server_tags: &[String]) -> Result<(), ApiError> {
        refuse_if(!self.cluster.is_empty(), || {
            ApiError::no_suitable_peers(format_args!("this server is not in cluster {:?}", self.cluster))
        })?;
        let has = |tag: &str| server_tags.contains(&tag.trim().to_lowercase());
        let is_met = |tag: &str| tag.strip_prefix('!').map_or_else(|| has(tag), |excluded| !has(excluded));
        let unmet: Vec<_> = self.tags.iter().filter(|tag| !is_met(tag)).map(|tag| format!("'{tag}'")).collect();
        refuse_if(!unmet.is_empty(), || {
            ApiError::no_suitable_peers(format_args!("tags not matched [{}]", unmet.join(", ")))
        })
    }
}

impl std::fmt::Display for Placement {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde_json::json!(self).fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_server_fits_if_it_has_each_tag_and_none_that_is_excluded() {
        let fit = |placement| Placement::deserialize(placement).unwrap().check_fit(&["ssd".into(), "az:1".into()]);
        assert_eq!(fit(json!({"tags": ["SSD", "!az:2"]})), Ok(()));
        let refusal = fit(json!({"tags": ["ssd", "hdd", "!az:1"]})).unwrap_err();
        assert_eq!(refusal.description, "no suitable peers for placement, tags not matched ['hdd', '!az:1']");
        assert_eq!(fit(json!({"cluster": "east"})).unwrap_err().err_code, 10005);
    }
}
