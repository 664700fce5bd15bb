//! The reports that HTTP and the system account both give, with nats-server's names and omissions.
//!
//! Long lists are typed, so that they cost little memory; the rest is built as JSON values.

mod accounts;
mod connz;
mod health;
mod jetstream;
mod link_settings;
mod links;
mod server;
mod subsz;

use serde::Serialize;
use serde_json::{Value, json};

pub use self::accounts::{StatzOptions, account_detail, account_stat, accountz, accstatz, user_info};
pub use self::connz::{ConnzOptions, State, connz, ip_and_port, kind_name, protocol_name};
pub use self::health::{HealthOptions, healthz, is_healthy};
pub use self::jetstream::{JszOptions, account_jsz, jsz};
pub use self::links::{LinkOptions, gatewayz, leafz, routez};
pub use self::server::{statsz, varz};
pub use self::subsz::{SubszOptions, subsz};
use super::Observer;
use super::clock::Time;

const PAGE_LEN_DEFAULT: usize = 1024;

/// What most reports open with.
#[derive(Serialize)]
struct Stamp {
    server_id: String,
    now: Time,
}

impl Stamp {
    fn new(observer: &Observer) -> Self {
        Self { server_id: observer.settings().info.server_id.clone(), now: observer.clock.now().time }
    }
}

fn stamped(observer: &Observer, report: Value) -> Value {
    joined(json!(Stamp::new(observer)), report)
}

/// The part of a list that was asked for.
#[derive(Clone, Copy, Serialize)]
struct Page {
    offset: usize,
    limit: usize,
}

impl Page {
    /// A number that is out of range stands for the default.
    fn new(offset: i64, limit: i64) -> Self {
        Self { offset: offset.max(0) as usize, limit: if limit > 0 { limit as usize } else { PAGE_LEN_DEFAULT } }
    }

    fn of<T>(self, list: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        list.into_iter().skip(self.offset).take(self.limit)
    }
}

/// The fields of two objects in one.
pub fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// An object without its fields that are null, false, zero or empty.
pub fn sparse(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| match value {
            Value::Null => false,
            Value::Bool(flag) => *flag,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(list) => !list.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
        });
    }
    object
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn nanos(duration: std::time::Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Bytes that are not UTF-8 become U+FFFD.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
