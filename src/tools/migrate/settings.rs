//! A source's configs as corelay can have them, with a note of all that had to change.

use serde_json::Value;

use super::Failure;
use super::report::Notes;
use crate::jetstream::standalone::{ConsumerConfig, StreamConfig, StreamDefaults, read_foreign};

/// What had to change in a config.
#[derive(Debug, Default)]
pub struct Adjustments {
    unknown_keys: Vec<String>,
    /// What one server cannot have. No message and no behaviour of a client depends on it.
    of_cluster: Vec<String>,
}

impl Adjustments {
    fn limit_replicas(&mut self, num_replicas: &mut i64) {
        if *num_replicas > 1 {
            self.of_cluster.push(format!("its {num_replicas} replicas are brought down to 1"));
            *num_replicas = 1;
        }
    }

    /// `owner` names the stream or the consumer.
    pub fn report(&self, owner: &str, notes: &mut Notes) {
        for key in &self.unknown_keys {
            notes.add_omission(&format!("the setting {key} of {owner}"), "corelay does not know it");
        }
        self.of_cluster.iter().for_each(|change| notes.add(format!("{owner}: {change}")));
    }
}

/// The config is checked.
pub fn of_stream(json: &Value) -> Result<(StreamConfig, Adjustments), Failure> {
    let refusal = |cause: &dyn std::fmt::Display| Failure::Refused(format!("corelay refuses its settings: {cause}"));
    let (mut config, unknown_keys) = read_foreign::<StreamConfig>(json).map_err(|error| refusal(&error))?;
    let mut adjustments = Adjustments { unknown_keys, ..Adjustments::default() };
    adjustments.limit_replicas(&mut config.num_replicas);
    let placement = config.placement.take().filter(|it| *it != Default::default());
    adjustments.of_cluster.extend(placement.map(|placement| format!("its placement {placement} is dropped")));
    let config = config.checked(&StreamDefaults::default(), false).map_err(|error| refusal(&error.description))?;
    Ok((config.settle_seal(), adjustments))
}

/// The config has yet to be checked.
pub fn of_consumer(json: &Value) -> Result<(ConsumerConfig, Adjustments), String> {
    let (mut config, unknown_keys) = read_foreign::<ConsumerConfig>(json).map_err(|error| error.to_string())?;
    let mut adjustments = Adjustments { unknown_keys, ..Adjustments::default() };
    adjustments.limit_replicas(&mut config.num_replicas);
    Ok((config, adjustments))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_clusters_stream_is_brought_down_to_one_server() {
        let given =
            json!({"name": "S", "num_replicas": 3, "placement": {"tags": ["ssd"]}, "novel": 1, "unused": false});
        let (config, adjustments) = of_stream(&given).unwrap();
        let mut notes = Notes::default();
        adjustments.report("S", &mut notes);
        assert_eq!((config.num_replicas, config.placement), (1, None));
        let expected = [
            "the setting novel of S: NOT IMPORTED: corelay does not know it",
            "S: its 3 replicas are brought down to 1",
            r#"S: its placement {"tags":["ssd"]} is dropped"#,
        ];
        assert_eq!(notes.lines(), expected);
        assert!(notes.has_omission());
        assert_eq!(of_consumer(&json!({"num_replicas": 3})).unwrap().0.num_replicas, 1);
    }

    #[test]
    fn a_setting_that_corelay_refuses_is_named() {
        let refusal = of_stream(&json!({"name": "S", "retention": "forever"})).unwrap_err().to_string();
        assert!(refusal.starts_with("corelay refuses its settings: retention"), "{refusal}");
    }
}
