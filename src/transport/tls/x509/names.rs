//! Distinguished names: a certificate's subject, and a user's name in the syntax of RFC 4514.

use std::fmt;

use hashbrown::HashMap;
use x509_parser::asn1_rs::{Any, Tag};
use x509_parser::x509::X509Name;

/// In the order in which Go prints them.
const STANDARD_TYPES: [(&str, &str); 9] = [
    ("2.5.4.5", "SERIALNUMBER"),
    ("2.5.4.3", "CN"),
    ("2.5.4.11", "OU"),
    ("2.5.4.10", "O"),
    ("2.5.4.17", "POSTALCODE"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.6", "C"),
];
const DOMAIN_COMPONENT: (&str, &str) = ("0.9.2342.19200300.100.1.25", "DC");

/// A name's parts, most specific first. Each part is a sorted set of attribute types, in upper case, with their values.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct DistinguishedName(Vec<Vec<(String, Vec<u8>)>>);

impl DistinguishedName {
    fn new(mut parts: Vec<Vec<(String, Vec<u8>)>>) -> Option<Self> {
        parts.iter_mut().for_each(|part| part.sort());
        (!parts.is_empty()).then_some(Self(parts))
    }

    /// `None` for text that is no distinguished name.
    pub fn parse(text: &str) -> Option<Self> {
        let (mut parts, mut part, mut kind) = (Vec::new(), Vec::new(), None);
        // Blanks around a word do not count, unless they are escaped.
        let (mut word, mut word_len) = (Vec::new(), 0);
        let mut bytes = text.bytes().chain([b',']);
        while let Some(byte) = bytes.next() {
            match byte {
                b'=' if kind.is_none() => {
                    word.truncate(std::mem::take(&mut word_len));
                    kind = Some(String::from_utf8(std::mem::take(&mut word)).ok()?.to_ascii_uppercase());
                }
                b',' | b'+' => {
                    word.truncate(std::mem::take(&mut word_len));
                    part.push((kind.take().filter(|kind| !kind.is_empty())?, std::mem::take(&mut word)));
                    if byte == b',' {
                        parts.push(std::mem::take(&mut part));
                    }
                }
                b'#' if word.is_empty() => return None,
                b' ' => word.extend((!word.is_empty()).then_some(byte)),
                _ => {
                    word.push(if byte == b'\\' { unescape(&mut bytes)? } else { byte });
                    word_len = word.len();
                }
            }
        }
        Self::new(parts).filter(|_| kind.is_none() && word.is_empty())
    }

    fn sorted(&self) -> Self {
        let mut sorted = self.clone();
        sorted.0.sort();
        sorted
    }
}

/// Finds the users whose names are distinguished names, by the parts of those names in any order.
#[derive(PartialEq)]
pub struct Directory(HashMap<DistinguishedName, Vec<(DistinguishedName, String)>>);

impl Directory {
    pub fn new<'a>(users: impl Iterator<Item = &'a str>) -> Self {
        let mut by_parts = HashMap::<_, Vec<_>>::new();
        for (name, user) in users.filter_map(|user| Some((DistinguishedName::parse(user)?, user))) {
            by_parts.entry(name.sorted()).or_default().push((name, user.to_owned()));
        }
        Self(by_parts)
    }

    /// Returns the users whose names have the same parts. Those with the parts in the same order come first.
    pub(in crate::transport::tls) fn matches<'a>(
        &'a self,
        name: &'a DistinguishedName,
    ) -> impl Iterator<Item = &'a String> {
        let alike = self.0.get(&name.sorted()).into_iter().flatten();
        alike.clone().filter(move |(own, _)| own == name).chain(alike).map(|(_, user)| user)
    }
}

fn unescape(bytes: &mut impl Iterator<Item = u8>) -> Option<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    match bytes.next()? {
        special if b" \"#+,;<=>\\".contains(&special) => Some(special),
        high => Some(digit(high)? << 4 | digit(bytes.next()?)?),
    }
}

/// A certificate's subject, in the certificate's order: each type's dotted identifier, and its value if that is text.
pub struct Subject(Vec<Vec<(String, Option<String>)>>);

impl Subject {
    pub fn of(name: &X509Name<'_>) -> Self {
        let parts = name.iter().map(|part| {
            part.iter().map(|attribute| (attribute.attr_type().to_id_string(), text(attribute.attr_value()))).collect()
        });
        Self(parts.collect())
    }

    fn values<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().flatten().filter(move |(own, _)| own == id).filter_map(|(_, value)| value.as_deref())
    }

    pub fn distinguished_name(&self) -> Option<DistinguishedName> {
        let attribute = |(id, value): &(String, Option<String>)| {
            let (_, kind) = STANDARD_TYPES.iter().chain([&DOMAIN_COMPONENT]).find(|(known, _)| known == id)?;
            Some((kind.to_string(), value.clone()?.into_bytes()))
        };
        let parts = self.0.iter().rev().map(|part| part.iter().map(attribute).collect::<Option<_>>());
        DistinguishedName::new(parts.collect::<Option<_>>()?)
    }

    fn standard_parts(&self) -> Vec<String> {
        let part = |&(id, kind): &(&str, &str)| {
            let mut values: Vec<_> = self.values(id).map(|value| format!("{kind}={}", escape(value))).collect();
            // Go keeps only the last of these.
            if matches!(kind, "CN" | "SERIALNUMBER") { values.pop().unwrap_or_default() } else { values.join("+") }
        };
        STANDARD_TYPES.iter().map(part).filter(|part| !part.is_empty()).collect()
    }

    pub fn spellings(&self) -> Vec<String> {
        let standard = self.standard_parts().join(",");
        let domain: String = self.values(DOMAIN_COMPONENT.0).map(|value| format!(",DC={value}")).collect();
        if domain.is_empty() { vec![standard] } else { vec![format!("{standard}{domain}"), standard] }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = self.standard_parts();
        let others = self.0.iter().flatten().rev().filter(|(id, _)| STANDARD_TYPES.iter().all(|known| known.0 != id));
        parts.extend(others.map(|(id, value)| format!("{id}={}", escape(value.as_deref().unwrap_or_default()))));
        f.write_str(&parts.join(","))
    }
}

fn text(value: &Any<'_>) -> Option<String> {
    match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::NumericString => {
            String::from_utf8(value.data.to_vec()).ok()
        }
        Tag::TeletexString => Some(value.data.iter().map(|&byte| char::from(byte)).collect()),
        Tag::BmpString => char::decode_utf16(value.data.as_chunks().0.iter().map(|&unit| u16::from_be_bytes(unit)))
            .collect::<Result<_, _>>()
            .ok(),
        _ => None,
    }
}

fn escape(value: &str) -> String {
    let escaped = value.char_indices().flat_map(|(at, character)| {
        let is_special = match character {
            ',' | '+' | '"' | '\\' | '<' | '>' | ';' => true,
            ' ' => at == 0 || at + 1 == value.len(),
            '#' => at == 0,
            _ => false,
        };
        is_special.then_some('\\').into_iter().chain([character])
    });
    escaped.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_case_of_types_and_escapes_do_not_change_a_name_and_all_else_does() {
        let name = |text| DistinguishedName::parse(text).unwrap();
        let plain = name(r"CN=a b,OU=x+OU=y,O=Acme\, Inc.");
        assert_eq!(plain, name(r" cn = a b , ou=y + OU=x, o=Acme\2c Inc. "));
        assert_eq!(plain.sorted(), name(r"O=Acme\, Inc.,CN=a b,OU=x+OU=y").sorted());
        for other in [r"CN=A b,OU=x+OU=y,O=Acme\, Inc.", r"CN=a b\ ,OU=x+OU=y,O=Acme\, Inc.", "CN=a b,OU=x+OU=y"] {
            assert_ne!(plain.sorted(), name(other).sorted(), "{other}");
        }
        assert_ne!(name("DC=a,DC=a,DC=b").sorted(), name("DC=a,DC=b,DC=b").sorted());
        for text in ["", "ann@example.com", "CN=a,b", "=a", r"CN=a\", r"CN=a,O=b\", r"CN=\zz", "CN=#0c0161"] {
            assert_eq!(DistinguishedName::parse(text), None, "{text}");
        }
    }
}
