//! The envelope of JetStream's answers: JSON that holds either an `error` or what was asked for.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::ClientError;
use crate::base::text::printable;

#[derive(Deserialize)]
struct Envelope {
    error: Option<Refusal>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Refusal {
    err_code: u32,
    description: String,
}

/// Reads an answer of the API, or the acknowledgement of a publish.
pub fn parse_answer<T: DeserializeOwned>(json: &[u8]) -> Result<T, ClientError> {
    let unreadable = |_| ClientError::Answer(printable(json));
    match serde_json::from_slice::<Envelope>(json).map_err(unreadable)?.error {
        Some(Refusal { err_code, description }) => {
            Err(ClientError::Refused { code: err_code, description: printable(description.as_bytes()) })
        }
        None => serde_json::from_slice(json).map_err(unreadable),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Deserialize)]
    struct Ack {
        seq: u64,
    }

    #[test]
    fn an_error_outweighs_the_fields_beside_it() {
        let read = |json: &str| parse_answer::<Ack>(json.as_bytes()).map(|ack| ack.seq).map_err(|e| e.to_string());
        assert_eq!(read(r#"{"stream":"S","seq":7}"#), Ok(7));
        let refused = read(r#"{"error":{"code":503,"err_code":10077,"description":"full\n"},"seq":0}"#);
        assert_eq!(refused.unwrap_err(), "it refused: full (10077)");
        assert_eq!(read("+OK").unwrap_err(), "it gave an answer that cannot be read: +OK");
    }
}
