//! Reads a filter, and checks its fields and the types of its values, so that a filter that parses cannot fail later.
//!
//! From tightest to loosest, the logical operators are `not`, `and`, `xor` and `or`.

use memchr::memmem::Finder;
use regex::bytes::RegexBuilder;

use super::lexer::{self, Problem, Token};
use super::{Expression, Literal, Relation, Test};
use crate::tools::dissect::fields::{self, Field, Type};

/// Of parentheses and negations. It bounds the stack, here and where the filter is applied.
const DEPTH_MAX: usize = 100;
/// Of a word that a message quotes.
const QUOTED_CHARS_MAX: usize = 80;

type Chain = fn(Vec<Expression>) -> Expression;
const CHAINS: [([&str; 2], Chain); 3] =
    [(["or", "||"], Expression::Or), (["xor", "^^"], Expression::Xor), (["and", "&&"], Expression::And)];

/// Each operator's spellings, and whether it must hold for all of a field's values.
const RELATIONS: [(&[&str], Relation, bool); 8] = [
    (&["==", "eq", "any_eq"], Relation::Equal, false),
    (&["!=", "ne", "all_ne"], Relation::Unequal, true),
    (&["===", "all_eq"], Relation::Equal, true),
    (&["!==", "any_ne"], Relation::Unequal, false),
    (&["<", "lt"], Relation::Less, false),
    (&["<=", "le"], Relation::AtMost, false),
    (&[">", "gt"], Relation::Greater, false),
    (&[">=", "ge"], Relation::AtLeast, false),
];

struct Parser<'a> {
    tokens: Vec<(usize, Token<'a>)>,
    next: usize,
    depth: usize,
}

/// The field on the left of an operator.
#[derive(Clone, Copy)]
struct Operand<'a> {
    name: &'a str,
    value_type: Type,
}

pub fn parse(filter: &str) -> Result<Expression, Problem> {
    let mut parser = Parser { tokens: lexer::tokens(filter)?, next: 0, depth: 0 };
    if parser.peek() == Token::End {
        return Ok(Expression::And(Vec::new()));
    }
    let expression = parser.chain(0)?;
    if parser.peek() == Token::End { Ok(expression) } else { Err(parser.expected("an operator or the end")) }
}

impl<'a> Parser<'a> {
    fn peek(&self) -> Token<'a> {
        self.tokens[self.next].1
    }

    fn problem(&self, text: String) -> Problem {
        (self.tokens[self.next].0, text)
    }

    fn expected(&self, wanted: &str) -> Problem {
        let found = match self.peek() {
            Token::Word(text) | Token::Sign(text) => format!("`{text:.QUOTED_CHARS_MAX$}`"),
            Token::Quoted { text, .. } => format!("\"{text:.QUOTED_CHARS_MAX$}\""),
            Token::End => "the end".into(),
        };
        self.problem(format!("expected {wanted}, but found {found}"))
    }

    fn is_at(&self, spellings: &[&str]) -> bool {
        matches!(self.peek(), Token::Word(text) | Token::Sign(text)
            if spellings.iter().any(|spelling| text.eq_ignore_ascii_case(spelling)))
    }

    fn accept(&mut self, spellings: &[&str]) -> bool {
        let is_there = self.is_at(spellings);
        self.next += usize::from(is_there);
        is_there
    }

    fn require(&mut self, sign: &str) -> Result<(), Problem> {
        if self.accept(&[sign]) { Ok(()) } else { Err(self.expected(&format!("`{sign}`"))) }
    }

    fn chain(&mut self, level: usize) -> Result<Expression, Problem> {
        let Some((spellings, join)) = CHAINS.get(level) else { return self.term() };
        let mut parts = vec![self.chain(level + 1)?];
        while self.accept(spellings) {
            parts.push(self.chain(level + 1)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
    }

    fn term(&mut self) -> Result<Expression, Problem> {
        if !self.is_at(&["not", "!", "("]) {
            return self.condition();
        } else if self.depth == DEPTH_MAX {
            return Err(self.problem(format!("the filter nests more than {DEPTH_MAX} deep")));
        }
        self.depth += 1;
        let expression = if self.accept(&["not", "!"]) {
            Expression::Not(Box::new(self.term()?))
        } else {
            self.require("(")?;
            let inner = self.chain(0)?;
            self.require(")")?;
            inner
        };
        self.depth -= 1;
        Ok(expression)
    }

    fn condition(&mut self) -> Result<Expression, Problem> {
        let asks_all = if self.accept(&["all"]) { Some(true) } else { self.accept(&["any"]).then_some(false) };
        let (field, operand) = self.field()?;
        let operator_at = self.tokens[self.next].0;
        let check_type = |is_search: bool| {
            let problem = match operand.value_type {
                Type::Label => "has no value; it is tested by its name alone",
                Type::Integer | Type::Seconds | Type::Address if is_search => "is not text, so it cannot be searched",
                _ => return Ok(()),
            };
            Err((operator_at, format!("`{}` {problem}", operand.name)))
        };
        let mut is_negated = false;
        let (test, needs_all) = if let Some(&(_, relation, all)) = RELATIONS.iter().find(|it| self.accept(it.0)) {
            check_type(false)?;
            (Test::Compare(relation, self.literal(operand)?), all)
        } else if self.accept(&["contains"]) {
            check_type(true)?;
            (Test::Contains(Box::new(Finder::new(&self.text(false)?).into_owned())), false)
        } else if self.accept(&["matches", "~"]) {
            check_type(true)?;
            (self.pattern()?, false)
        } else if self.is_at(&["in", "not"]) {
            check_type(false)?;
            is_negated = self.accept(&["not"]);
            self.require("in")?;
            (self.set(operand)?, false)
        } else if asks_all.is_some() {
            return Err(self.expected("a comparison"));
        } else {
            return Ok(Expression::Exists(field));
        };
        let all = asks_all.unwrap_or(needs_all || is_negated) != is_negated;
        let presence = Expression::Exists(field.clone());
        let condition = if all { Expression::All(field, test) } else { Expression::Any(field, test) };
        // `not in` is to `in` what `!=` is to `==`.
        Ok(if is_negated { Expression::And(vec![presence, Expression::Not(Box::new(condition))]) } else { condition })
    }

    fn field(&mut self) -> Result<(Field, Operand<'a>), Problem> {
        let is_keyword = CHAINS.iter().any(|chain| self.is_at(&chain.0));
        let name = match self.peek() {
            Token::Word(name) if name.starts_with(char::is_alphabetic) && !is_keyword => name,
            _ => return Err(self.expected("a field")),
        };
        let Some(field) = Field::named(name) else {
            let name = format!("{name:.QUOTED_CHARS_MAX$}");
            return Err(self.problem(match name.as_str() {
                _ if self.tokens[self.next + 1].1 == Token::Sign("(") => format!("functions such as `{name}` are not supported"),
                "nats.response.in" | "nats.request.latency" => format!(
                    "`{name}` is not known when a request is listed; replies have `nats.request.in` and `nats.response.latency`"
                ),
                _ => format!("unknown field `{name}`; did you mean `{}`?", fields::nearest(&name)),
            }));
        };
        self.next += 1;
        let value_type = field.value_type();
        Ok((field, Operand { name, value_type }))
    }

    fn text(&mut self, is_pattern: bool) -> Result<Vec<u8>, Problem> {
        let is_keyword = self.is_at(&["not"]) || CHAINS.iter().any(|chain| self.is_at(&chain.0));
        let text = match self.peek() {
            Token::Quoted { text, is_raw: true } => text.into(),
            Token::Quoted { text, .. } => lexer::unescape(text, is_pattern).map_err(|text| self.problem(text))?,
            Token::Word(_) if is_pattern => return Err(self.expected("a regular expression in double quotes")),
            Token::Word(word) if word.contains('.') && Field::named(word).is_some() => {
                return Err(self.problem("two fields cannot be compared; text takes double quotes".into()));
            }
            Token::Word(word) if !is_keyword => word.into(),
            _ => return Err(self.expected("a value")),
        };
        self.next += 1;
        Ok(text)
    }

    fn literal(&mut self, operand: Operand<'_>) -> Result<Literal, Problem> {
        let mut text = self.text(false)?;
        if operand.name == "nats.op" {
            text.make_ascii_uppercase();
        }
        Literal::new(text, operand.value_type).map_err(|needed| {
            self.next -= 1;
            self.expected(&format!("{needed} for `{}`", operand.name))
        })
    }

    fn pattern(&mut self) -> Result<Test, Problem> {
        let at = self.tokens[self.next].0;
        let mut pattern = String::new();
        for chunk in self.text(true)?.utf8_chunks() {
            pattern += chunk.valid();
            pattern.extend(chunk.invalid().iter().map(|byte| format!("(?-u:\\x{byte:02x})")));
        }
        RegexBuilder::new(&pattern).case_insensitive(true).build().map(Test::Matches).map_err(|error| {
            let error = error.to_string();
            let reason = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            (at, format!("bad regular expression: {reason}"))
        })
    }

    fn set(&mut self, operand: Operand<'_>) -> Result<Test, Problem> {
        self.require("{")?;
        let mut ranges = Vec::new();
        loop {
            let low = self.literal(operand)?;
            let high = if self.accept(&[".."]) { self.literal(operand)? } else { low.clone() };
            ranges.push((low, high));
            if !self.accept(&[","]) {
                return self.require("}").map(|()| Test::In(ranges));
            }
        }
    }
}
