//! Reads JSON as Go does, because clients are tested against that: keys match in any letter case, the last of a
//! repeated key wins, and `null` stands for a type's zero. An error names the field that it is about.

use std::collections::BTreeMap;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde::{Serialize, forward_to_deserialize_any};
use serde_json::{Error, Map, Value};

/// Parses a body. An empty one is `null`.
pub(super) fn parse(body: &[u8]) -> Result<Value, Error> {
    if body.trim_ascii().is_empty() { Ok(Value::Null) } else { serde_json::from_str(&String::from_utf8_lossy(body)) }
}

/// Converts `value`. Unknown fields are refused if `is_strict`, and ignored otherwise.
pub(super) fn convert<T: DeserializeOwned>(value: Value, is_strict: bool) -> Result<T, Error> {
    T::deserialize(Lenient { value, field: None, is_strict })
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8], is_strict: bool) -> Result<T, Error> {
    convert(parse(body)?, is_strict)
}

pub(super) fn append(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("every key is a string, and a vector takes every write");
}

/// Go's `omitempty`.
pub fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

struct Lenient {
    value: Value,
    /// The innermost field that holds the value.
    field: Option<&'static str>,
    is_strict: bool,
}

impl Lenient {
    /// Reads a value that has no members, with `zero` in place of `null`.
    fn scalar<T>(self, zero: Value, read: impl FnOnce(Value) -> Result<T, Error>) -> Result<T, Error> {
        let field = self.field;
        read(if self.value.is_null() { zero } else { self.value }).map_err(|error| in_field(field, error))
    }

    fn into_object(self) -> Result<Map<String, Value>, Error> {
        self.scalar(Map::new().into(), |value| match value {
            Value::Object(members) => Ok(members),
            _ => Err(Error::custom("expected an object")),
        })
    }
}

fn in_field(field: Option<&str>, error: Error) -> Error {
    match field {
        Some(field) => Error::custom(format_args!("{field}: {error}")),
        None => error,
    }
}

impl IntoDeserializer<'_, Error> for Lenient {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! scalars {
    ($($method:ident = $zero:expr),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.scalar($zero.into(), |value| value.$method(visitor))
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient {
    type Error = Error;

    scalars!(deserialize_any = (), deserialize_bool = false, deserialize_string = "");
    scalars!(deserialize_i32 = 0, deserialize_i64 = 0, deserialize_u64 = 0);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.scalar(Value::Null, |value| match value {
            Value::String(_) => value.deserialize_enum(name, variants, visitor),
            _ => Err(Error::custom(format_args!("expected one of {variants:?}"))),
        })
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Self { value, field, is_strict } = self;
        let members = match value {
            Value::Null => Vec::new(),
            Value::Array(members) => members,
            _ => return Err(in_field(field, Error::custom("expected an array"))),
        };
        visitor.visit_seq(SeqDeserializer::new(members.into_iter().map(|value| Self { value, field, is_strict })))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let (field, is_strict) = (self.field, self.is_strict);
        let members = self.into_object()?.into_iter().map(|(key, value)| (key, Self { value, field, is_strict }));
        visitor.visit_map(MapDeserializer::new(members))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let is_strict = self.is_strict;
        let mut members = BTreeMap::new();
        for (key, value) in self.into_object()? {
            match fields.iter().find(|field| field.eq_ignore_ascii_case(&key)) {
                Some(&field) => drop(members.insert(field, Self { value, field: Some(field), is_strict })),
                None if is_strict => return Err(Error::custom(format_args!("json: unknown field {key:?}"))),
                None => {}
            }
        }
        visitor.visit_map(MapDeserializer::new(members.into_iter()))
    }

    forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct identifier
        ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jetstream::api::StreamConfig;

    #[test]
    fn keys_match_in_any_case_and_null_is_zero() {
        let body = br#"{"NAME":"a","max_msgs":1,"max_msgs":2,"max_age":null,"subjects":null,"mirror":null,
            "no_ack":null,"metadata":{"Key":null},"consumer_limits":{"Max_Ack_Pending":3}}"#;
        let mut expected = StreamConfig { name: "a".into(), max_msgs: 2, ..StreamConfig::default() };
        expected.metadata.insert("Key".into(), String::new());
        expected.consumer_limits.max_ack_pending = 3;
        assert_eq!(decode::<StreamConfig>(body, true).unwrap(), expected);
    }

    #[test]
    fn an_error_names_its_field() {
        for (body, start) in [
            (r#"{"max_msgs":"ten"}"#, "max_msgs: "),
            (r#"{"max_msgs":1.0}"#, "max_msgs: "),
            (r#"{"max_msg_size":4294967296}"#, "max_msg_size: "),
            (r#"{"retention":"forever"}"#, "retention: "),
            (r#"{"retention":null}"#, "retention: "),
            (r#"{"subjects":"a"}"#, "subjects: "),
            (r#"{"subjects":[1]}"#, "subjects: "),
            (r#"{"consumer_limits":{"x":1}}"#, "json: unknown field \"x\""),
            ("[]", "expected an object"),
        ] {
            let error = decode::<StreamConfig>(body.as_bytes(), true).unwrap_err().to_string();
            assert!(error.starts_with(start), "{body}: {error}");
        }
        assert_eq!(decode::<StreamConfig>(br#"{"x":1}"#, false).unwrap(), StreamConfig::default());
    }
}
