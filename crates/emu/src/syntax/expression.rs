//! Operands and constant expressions.

use super::lexer::Token;
use super::parser::Parser;
use super::{Form, Number, Operand, Parsed, Rejection};

/// Binary operators, from the loosest.
const PRECEDENCE: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

impl<'a> Parser<'a> {
    pub(super) fn guard(&mut self) -> Parsed<Operand<'a>> {
        let (start, is_negated) = (self.span, self.eat("!")?);
        let name = self.name()?.0;
        let form = if is_negated { Form::Not(name) } else { Form::Name { name, component: None, offset: 0 } };
        Ok(Operand { span: self.since(start), form })
    }

    pub(super) fn operand(&mut self) -> Parsed<Operand<'a>> {
        let first = self.single_operand()?;
        if !self.eat("|")? {
            return Ok(first);
        }
        let second = self.single_operand()?;
        Ok(Operand { span: self.since(first.span), form: Form::Pair(Box::new([first, second])) })
    }

    fn single_operand(&mut self) -> Parsed<Operand<'a>> {
        let start = self.span;
        let list = |p: &mut Self, close| p.advance().and_then(|()| p.nested(|p| p.separated(close, Self::operand)));
        let form = match self.token {
            Token::Mark("[") => Form::Address(list(self, "]")?),
            Token::Mark("{") => Form::Vector(list(self, "}")?),
            Token::Mark("(") if matches!(self.lookahead()?, Token::Name(_) | Token::Mark(")")) => {
                Form::List(list(self, ")")?)
            }
            Token::Mark("!") if matches!(self.lookahead()?, Token::Name(_)) => return self.guard(),
            Token::Name("_") => self.advance().map(|()| Form::Sink)?,
            Token::Name(name) if name != "WARP_SZ" => {
                self.advance()?;
                if self.eat("[")? {
                    let index = self.integer()?;
                    self.expect("]")?;
                    Form::Element(name, index)
                } else {
                    let component = if let Token::Dotted(word) = self.token { Some(word) } else { None };
                    if component.is_some() {
                        self.advance()?;
                    }
                    Form::Name { name, component, offset: self.offset()? }
                }
            }
            _ => Form::Number(self.constant()?),
        };
        Ok(Operand { span: self.since(start), form })
    }

    /// What is added to a name, if anything.
    pub(super) fn offset(&mut self) -> Parsed<i64> {
        if self.is("+") || self.is("-") { self.integer() } else { Ok(0) }
    }

    pub(super) fn integer(&mut self) -> Parsed<i64> {
        let start = self.span;
        match self.constant()? {
            Number::Integer(value) => Ok(value),
            _ => Err(Rejection::invalid(self.since(start), "expected a whole number")),
        }
    }

    pub(super) fn constant(&mut self) -> Parsed<Number> {
        let condition = self.binary(0)?;
        if !self.eat("?")? {
            return Ok(condition);
        }
        let chosen = self.nested(Self::constant)?;
        self.expect(":")?;
        let otherwise = self.nested(Self::constant)?;
        Ok(if matches!(condition, Number::Integer(0)) { otherwise } else { chosen })
    }

    fn binary(&mut self, loosest: usize) -> Parsed<Number> {
        let start = self.span;
        let mut left = self.nested(Self::unary)?;
        while let Token::Mark(mark) = self.token
            && let Some(level) = (loosest..PRECEDENCE.len()).find(|&level| PRECEDENCE[level].contains(&mark))
        {
            self.advance()?;
            let right = self.nested(|p| p.binary(level + 1))?;
            left = apply(mark, left, right)
                .ok_or_else(|| Rejection::invalid(self.since(start), "this constant expression has no value"))?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Parsed<Number> {
        let start = self.span;
        match self.token {
            Token::Number(number) => self.advance().map(|()| number),
            Token::Name("WARP_SZ") => self.advance().map(|()| Number::Integer(32)),
            Token::Mark("(") => {
                self.advance()?;
                if self.eat_dotted("s64")? || self.eat_dotted("u64")? {
                    self.expect(")")?;
                    return self.nested(Self::unary);
                }
                let inner = self.constant()?;
                self.expect(")").map(|()| inner)
            }
            Token::Mark(mark @ ("+" | "-" | "~" | "!")) => {
                self.advance()?;
                Ok(match (mark, self.nested(Self::unary)?) {
                    ("+", number) => number,
                    ("-", Number::Integer(value)) => Number::Integer(value.wrapping_neg()),
                    ("-", Number::Single(bits)) => Number::Single(bits ^ 1 << 31),
                    ("-", Number::Double(value)) => Number::Double(-value),
                    ("~", Number::Integer(value)) => Number::Integer(!value),
                    (_, Number::Integer(value)) => Number::Integer((value == 0).into()),
                    _ => return Err(Rejection::invalid(self.since(start), format!("`{mark}` needs a whole number"))),
                })
            }
            _ => Err(self.expected("an operand")),
        }
    }
}

fn apply(mark: &str, left: Number, right: Number) -> Option<Number> {
    Some(match (left, right) {
        (Number::Integer(a), Number::Integer(b)) => Number::Integer(match mark {
            "+" => a.wrapping_add(b),
            "-" => a.wrapping_sub(b),
            "*" => a.wrapping_mul(b),
            "/" => a.checked_div(b)?,
            "%" => a.checked_rem(b)?,
            "<<" => a.wrapping_shl(b as u32),
            ">>" => a.wrapping_shr(b as u32),
            "&" => a & b,
            "|" => a | b,
            "^" => a ^ b,
            "&&" => (a != 0 && b != 0).into(),
            "||" => (a != 0 || b != 0).into(),
            "==" => (a == b).into(),
            "!=" => (a != b).into(),
            "<" => (a < b).into(),
            ">" => (a > b).into(),
            "<=" => (a <= b).into(),
            _ => (a >= b).into(),
        }),
        (Number::Double(a), Number::Double(b)) => Number::Double(match mark {
            "+" => a + b,
            "-" => a - b,
            "*" => a * b,
            "/" => a / b,
            _ => return None,
        }),
        _ => return None,
    })
}
