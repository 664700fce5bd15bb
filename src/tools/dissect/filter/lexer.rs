//! Splits a filter into words, strings and signs, each with the place where it starts.

/// Where in the filter, in bytes, and what is wrong there.
pub type Problem = (usize, String);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token<'a> {
    /// A field, a keyword, or a value without quotes.
    Word(&'a str),
    /// What stands between double quotes, with its escapes as typed.
    Quoted {
        text: &'a str,
        is_raw: bool,
    },
    Sign(&'static str),
    End,
}

/// A sign comes before those that it starts with.
const SIGNS: [&str; 19] =
    ["===", "!==", "==", "!=", "<=", ">=", "&&", "||", "^^", "..", "<", ">", "!", "~", "(", ")", "{", "}", ","];

/// The last token is always `End`.
pub fn tokens(filter: &str) -> Result<Vec<(usize, Token<'_>)>, Problem> {
    let mut tokens = Vec::new();
    let mut rest = filter.trim_start();
    while let Some(first) = rest.chars().next() {
        let at = filter.len() - rest.len();
        let is_raw = rest.starts_with("r\"") || rest.starts_with("R\"");
        let (token, len) = if is_raw || first == '"' {
            let start = 1 + usize::from(is_raw);
            let len = quoted_len(&rest[start..]).ok_or((at, "this string has no closing quote".into()))?;
            (Token::Quoted { text: &rest[start..][..len], is_raw }, start + len + 1)
        } else if let Some(sign) = SIGNS.into_iter().find(|sign| rest.starts_with(sign)) {
            (Token::Sign(sign), sign.len())
        } else if is_in_word(first) {
            let ends = |&(at, next): &(usize, char)| !is_in_word(next) || rest[at..].starts_with("..");
            let len = rest.char_indices().find(ends).map_or(rest.len(), |end| end.0);
            (Token::Word(&rest[..len]), len)
        } else {
            return Err((at, complaint(first)));
        };
        tokens.push((at, token));
        rest = rest[len..].trim_start();
    }
    tokens.push((filter.len(), Token::End));
    Ok(tokens)
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || "_.-+:/$".contains(character)
}

fn complaint(unexpected: char) -> String {
    let hint = match unexpected {
        '=' => "; write `==` to compare",
        '&' => "; write `&&` or `and`",
        '|' => "; write `||` or `or`",
        '\'' | '“' | '”' | '‘' | '’' => "; strings take plain double quotes",
        '*' => "; for NATS wildcards there is --subject",
        '[' => "; slices are not supported",
        _ => "",
    };
    format!("unexpected `{unexpected}`{hint}")
}

fn quoted_len(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    text.bytes().position(|byte| {
        let is_end = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    })
}

/// With `is_pattern`, an escape that strings do not have, such as `\.` or `\d`, is left for the regular expression.
pub fn unescape(mut text: &str, is_pattern: bool) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    while let Some((plain, escape)) = text.split_once('\\') {
        bytes.extend_from_slice(plain.as_bytes());
        let letter = escape.chars().next().expect("a string does not end in a lone backslash");
        text = &escape[letter.len_utf8()..];
        let invalid = || format!("`\\{letter}` starts no valid escape; write `\\\\` for a backslash");
        match letter {
            '\\' | '"' | '\'' => bytes.push(letter as u8),
            'a' | 'b' | 'f' | 'n' | 'r' | 't' | 'v' => {
                bytes.push(b"\x07\x08\x0c\n\r\t\x0b"["abfnrtv".find(letter).expect("it is one of these")]);
            }
            '0'..='7' | 'x' => {
                let (digits, radix, len_max) = if letter == 'x' { (text, 16, 2) } else { (escape, 8, 3) };
                let len = digits.chars().take(len_max).take_while(|digit| digit.is_digit(radix)).count();
                bytes.push(u8::from_str_radix(&digits[..len], radix).map_err(|_| invalid())?);
                text = &digits[len..];
            }
            'u' | 'U' => {
                let (digits, rest) = text.split_at_checked(if letter == 'u' { 4 } else { 8 }).ok_or_else(invalid)?;
                let character = u32::from_str_radix(digits, 16).ok().and_then(char::from_u32).ok_or_else(invalid)?;
                bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                text = rest;
            }
            _ if is_pattern => bytes.extend_from_slice(format!("\\{letter}").as_bytes()),
            _ => return Err(invalid()),
        }
    }
    bytes.extend_from_slice(text.as_bytes());
    Ok(bytes)
}
