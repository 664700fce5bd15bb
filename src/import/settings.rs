//! A source's configs as corelay can have them, with a note of all that had to change.

use serde_json::Value;

use super::Failure;
use crate::jetstream::offline::{ConsumerConfig, StreamConfig, StreamDefaults, read_foreign};

/// The config is checked.
pub fn of_stream(json: &Value) -> Result<(StreamConfig, Vec<String>), Failure> {
    let refusal = |cause: &dyn std::fmt::Display| Failure::Refused(format!("corelay refuses its settings: {cause}"));
    let (mut config, unknown) = read_foreign::<StreamConfig>(json).map_err(|error| refusal(&error))?;
    let mut notes: Vec<_> =
        unknown.iter().map(|key| format!("the setting {key} is unknown to corelay, and was dropped")).collect();
    if config.num_replicas > 1 {
        notes.push(format!("its {} replicas were brought down to 1", std::mem::replace(&mut config.num_replicas, 1)));
    }
    let placement = config.placement.take().filter(|it| it.as_object().is_none_or(|members| !members.is_empty()));
    notes.extend(placement.map(|placement| format!("its placement {placement} was dropped")));
    Ok((
        config.checked(&StreamDefaults::default(), false).map_err(|error| refusal(&error.description))?.settle_seal(),
        notes,
    ))
}

/// The config has yet to be checked.
pub fn of_consumer(json: &Value) -> Result<(ConsumerConfig, Vec<String>), String> {
    let (mut config, unknown) = read_foreign::<ConsumerConfig>(json).map_err(|error| error.to_string())?;
    let mut notes: Vec<_> =
        unknown.iter().map(|key| format!("the setting {key} is unknown to corelay, and was dropped")).collect();
    if config.num_replicas > 1 {
        notes.push(format!("its {} replicas were brought down to 1", std::mem::replace(&mut config.num_replicas, 1)));
    }
    Ok((config, notes))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_clusters_stream_is_brought_down_to_one_server() {
        let given =
            json!({"name": "S", "num_replicas": 3, "placement": {"tags": ["ssd"]}, "novel": 1, "unused": false});
        let (config, notes) = of_stream(&given).unwrap();
        assert_eq!((config.num_replicas, config.placement), (1, None));
        let expected = [
            "the setting novel is unknown to corelay, and was dropped",
            "its 3 replicas were brought down to 1",
            r#"its placement {"tags":["ssd"]} was dropped"#,
        ];
        assert_eq!(notes, expected);
        assert_eq!(of_consumer(&json!({"num_replicas": 3})).unwrap().0.num_replicas, 1);
    }

    #[test]
    fn a_setting_that_corelay_refuses_is_named() {
        let refusal = of_stream(&json!({"name": "S", "retention": "forever"})).unwrap_err().to_string();
        assert!(refusal.starts_with("corelay refuses its settings: retention"), "{refusal}");
    }
}
