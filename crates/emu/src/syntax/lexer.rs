//! Splits text into tokens, one at a time.

use super::{Number, Parsed, Rejection, Span};

#[derive(Clone, Copy, Debug)]
pub(super) enum Token<'a> {
    Name(&'a str),
    /// A directive or modifier, without its dot.
    Dotted(&'a str),
    Number(Number),
    /// Without its quotes.
    Text(&'a str),
    Mark(&'a str),
    End,
}

const DOUBLE_MARKS: [&str; 8] = ["<<", ">>", "<=", ">=", "==", "!=", "&&", "||"];
const SINGLE_MARKS: &[u8] = b"{}[]()<>,;:@!|+-*/%&^~=?";

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    text: &'a str,
    at: usize,
}

fn continues_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$'
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    pub(super) fn next(&mut self) -> Parsed<(Token<'a>, Span)> {
        self.skip_blanks()?;
        let start = self.at;
        let token = match (self.byte(0), self.byte(1)) {
            // The driver takes a C string, so a zero ends the text.
            (0, _) => Token::End,
            (b'.', next) if continues_name(next) => {
                self.at += 1;
                self.skip_while(continues_name);
                while self.rest().starts_with("::") {
                    self.at += 2;
                    self.skip_while(continues_name);
                }
                Token::Dotted(&self.text[start + 1..self.at])
            }
            (b'0'..=b'9', _) => Token::Number(self.number()?),
            (first, next) if continues_name(first) || first == b'%' && continues_name(next) => {
                self.at += 1;
                self.skip_while(continues_name);
                Token::Name(&self.text[start..self.at])
            }
            (b'"', _) => {
                self.at += 1;
                self.skip_while(|byte| !matches!(byte, b'"' | b'\n' | 0));
                if self.byte(0) != b'"' {
                    return Err(self.reject(start, "this string is never closed"));
                }
                self.at += 1;
                Token::Text(&self.text[start + 1..self.at - 1])
            }
            (first, _) if SINGLE_MARKS.contains(&first) => {
                self.at += if DOUBLE_MARKS.iter().any(|mark| self.rest().starts_with(mark)) { 2 } else { 1 };
                Token::Mark(&self.text[start..self.at])
            }
            _ => {
                let stray = self.rest().chars().next().unwrap_or_default();
                self.at += stray.len_utf8();
                return Err(self.reject(start, format!("{stray:?} cannot occur in PTX")));
            }
        };
        Ok((token, self.span_from(start)))
    }

    fn number(&mut self) -> Parsed<Number> {
        let start = self.at;
        let has_prefix = self.byte(0) == b'0' && b"xXfFdDbB".contains(&self.byte(1));
        self.skip_while(|byte| continues_name(byte) || byte == b'.' && !has_prefix);
        if !has_prefix && self.text[..self.at].ends_with(['e', 'E']) && matches!(self.byte(0), b'+' | b'-') {
            self.at += 1;
            self.skip_while(continues_name);
        }
        let word = &self.text[start..self.at];
        let integer = |digits: &str, radix| {
            let digits = digits.strip_suffix(['U', 'u']).unwrap_or(digits);
            u64::from_str_radix(digits, radix).ok().map(|value| Number::Integer(value as i64))
        };
        let number = match word.as_bytes() {
            [b'0', b'x' | b'X', ..] => integer(&word[2..], 16),
            [b'0', b'b' | b'B', ..] => integer(&word[2..], 2),
            [b'0', b'f' | b'F', digits @ ..] if digits.len() == 8 => {
                u32::from_str_radix(&word[2..], 16).ok().map(Number::Single)
            }
            [b'0', b'd' | b'D', digits @ ..] if digits.len() == 16 => {
                u64::from_str_radix(&word[2..], 16).ok().map(|bits| Number::Double(f64::from_bits(bits)))
            }
            _ if word.contains(['.', 'e', 'E']) => word.parse().ok().map(Number::Double),
            [b'0', ..] => integer(word, 8),
            _ => integer(word, 10),
        };
        number.ok_or_else(|| self.reject(start, "this is not a number that fits in 64 bits"))
    }

    fn skip_blanks(&mut self) -> Parsed<()> {
        loop {
            self.skip_while(|byte| byte.is_ascii_whitespace());
            match (self.byte(0), self.byte(1)) {
                (b'/', b'/') => self.skip_while(|byte| byte != b'\n'),
                (b'/', b'*') => {
                    self.at += 2;
                    let length = self.rest().find("*/");
                    self.at += length.ok_or_else(|| self.reject(self.at - 2, "this comment is never closed"))? + 2;
                }
                _ => return Ok(()),
            }
        }
    }

    fn skip_while(&mut self, keep: impl Fn(u8) -> bool) {
        self.at += self.text.as_bytes()[self.at..].iter().take_while(|&&byte| keep(byte)).count();
    }

    fn byte(&self, ahead: usize) -> u8 {
        self.text.as_bytes().get(self.at + ahead).copied().unwrap_or(0)
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn span_from(&self, start: usize) -> Span {
        Span { start: start as u32, end: self.at as u32 }
    }

    fn reject(&self, start: usize, message: impl Into<String>) -> Rejection {
        Rejection::invalid(self.span_from(start), message)
    }
}
