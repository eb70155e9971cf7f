//! Variables, parameters and their initial values.

use super::lexer::Token;
use super::parser::Parser;
use super::{Initial, Number, Parsed, Rejection, Storage, Type, Variable};

const MAX_ALIGNMENT: u32 = 1 << 16;
const MAX_DIMENSIONS: usize = 32;

impl<'a> Parser<'a> {
    /// The state space that the current token names.
    pub(super) fn storage(&self) -> Option<Storage> {
        Some(match self.token {
            Token::Dotted("reg") => Storage::Register,
            Token::Dotted("global") => Storage::Global,
            Token::Dotted("const") => Storage::Const,
            Token::Dotted("shared" | "shared::cta") => Storage::Shared,
            Token::Dotted("local") => Storage::Local,
            Token::Dotted("param") => Storage::Param,
            _ => return None,
        })
    }

    /// A declaration, from its state space to its semicolon.
    pub(super) fn variables(
        &mut self,
        storage: Storage,
        is_extern: bool,
        mut declare: impl FnMut(Variable<'a>),
    ) -> Parsed<()> {
        let common = Variable { is_extern, ..self.qualifiers(storage)? };
        loop {
            declare(self.declarator(common.clone())?);
            if !self.eat(",")? {
                return self.expect(";");
            }
        }
    }

    /// A list in parentheses, if there is one.
    pub(super) fn parameters(&mut self) -> Parsed<Vec<Variable<'a>>> {
        if !self.eat("(")? {
            return Ok(Vec::new());
        }
        self.separated(")", |p| {
            let storage = p.storage().filter(|storage| matches!(storage, Storage::Param | Storage::Register));
            let common = p.qualifiers(storage.ok_or_else(|| p.expected("`.param` or `.reg`"))?)?;
            p.declarator(common)
        })
    }

    pub(super) fn skip_attribute(&mut self) -> Parsed<()> {
        if self.eat_dotted("attribute")? {
            self.skip_past(")")?;
            self.eat(")")?;
        }
        Ok(())
    }

    fn qualifiers(&mut self, storage: Storage) -> Parsed<Variable<'a>> {
        self.advance()?;
        let (mut ty, mut alignment, mut components, mut is_pointer) = (None, None, 1, false);
        loop {
            self.skip_attribute()?;
            let (Token::Dotted(word), span) = (self.token, self.span) else { break };
            self.advance()?;
            match word {
                "align" => {
                    let bytes = self.count()?;
                    if !bytes.is_power_of_two() || bytes > MAX_ALIGNMENT {
                        let message = format!("an alignment must be a power of two up to {MAX_ALIGNMENT}");
                        return Err(Rejection::invalid(self.since(span), message));
                    }
                    // After `.ptr`, it is that of what is pointed at.
                    alignment = if is_pointer { alignment } else { Some(u64::from(bytes)) };
                }
                "ptr" => is_pointer = true,
                "global" | "shared" | "const" | "local" if is_pointer => {}
                "v2" => components = 2,
                "v4" => components = 4,
                _ => {
                    let unknown = || Rejection::unsupported(span, format!("the type `.{word}` is not modelled"));
                    ty = Some(Type::named(word).ok_or_else(unknown)?);
                }
            }
        }
        let ty = ty.ok_or_else(|| self.expected("a type"))?;
        Ok(Variable {
            name: "",
            span: self.span,
            storage,
            ty,
            is_extern: false,
            alignment: alignment.unwrap_or(components * ty.bytes() as u64),
            components,
            elements: Some(components),
            range: None,
            initial: Vec::new(),
        })
    }

    fn declarator(&mut self, mut variable: Variable<'a>) -> Parsed<Variable<'a>> {
        (variable.name, variable.span) = self.name()?;
        if self.eat("<")? {
            variable.range = Some(self.count()?.into());
            self.expect(">")?;
        }
        let mut extents = Vec::new();
        while extents.len() < MAX_DIMENSIONS && self.eat("[")? {
            extents.push(if self.is("]") { None } else { Some(self.integer()? as u64) });
            self.expect("]")?;
        }
        extents.extend((variable.components > 1).then_some(Some(variable.components)));
        variable.elements = volume(&extents);
        if self.eat("=")? {
            let length = self.initialiser(&extents, 0, &mut variable.initial)?;
            variable.elements = variable.elements.or(Some(length));
        }
        Ok(variable)
    }

    /// Reads the values from scalar `first` on, and returns how many scalars they span.
    fn initialiser(&mut self, extents: &[Option<u64>], first: u64, into: &mut Vec<(u64, Initial<'a>)>) -> Parsed<u64> {
        if !self.eat("{")? {
            into.push((first, self.initial()?));
            return Ok(1);
        }
        let inner = extents.get(1..).unwrap_or_default();
        let mut length = 0u64;
        self.separated("}", |p| {
            let step = if p.is("{") { volume(inner).unwrap_or(1) } else { 1 };
            p.nested(|p| p.initialiser(inner, first.saturating_add(length), into))?;
            length = length.saturating_add(step);
            Ok(())
        })?;
        Ok(length)
    }

    fn initial(&mut self) -> Parsed<Initial<'a>> {
        match (self.token, self.lookahead()?) {
            (Token::Number(Number::Integer(mask)), Token::Mark("(")) => {
                self.advance()?;
                self.advance()?;
                let (inner, mask) = (self.nested(Self::initial)?, mask as u64);
                self.expect(")")?;
                Ok(match inner {
                    Initial::Address { name, offset, .. } => Initial::Address { name, offset, mask },
                    Initial::Number(Number::Integer(value)) => {
                        Initial::Number(Number::Integer(((value as u64 & mask) >> (mask.trailing_zeros() % 64)) as i64))
                    }
                    other => other,
                })
            }
            (Token::Name(mut name), next) => {
                self.advance()?;
                if name == "generic" && matches!(next, Token::Mark("(")) {
                    self.advance()?;
                    name = self.name()?.0;
                    self.expect(")")?;
                }
                Ok(Initial::Address { name, offset: self.offset()?, mask: u64::MAX })
            }
            _ => self.constant().map(Initial::Number),
        }
    }
}

fn volume(extents: &[Option<u64>]) -> Option<u64> {
    extents.iter().try_fold(1u64, |volume, extent| Some(volume.saturating_mul((*extent)?)))
}
