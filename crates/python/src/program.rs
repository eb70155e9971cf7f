//! A traced `score_mod` or `mask_mod`, from its text to the typed builder.
//!
//! Exported graphs store the text, so an operation keeps its name and its meaning for good. Steps are separated by `;`,
//! and the last is the result. Each is `operation[:number]` and then the numbers of the earlier steps that it takes:
//! `score;head;load_float:0 1;add 0 2` is `score + tensor_0[head]`. A float's scalar is given as its bits.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::{LazyLock, Mutex, PoisonError};

use heedful::expr::{Builder, Expr, Indices, Number};
use heedful::{MaskMod, ScoreMod};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;

/// With more, all are forgotten. Each step of decoding may have other scalars.
const MOST_REMEMBERED: usize = 1024;

/// The text, and the scalars that it names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub text: String,
    pub scalars: Vec<i32>,
}

type Memory<T> = LazyLock<Mutex<HashMap<Program, T>>>;

#[derive(Clone, Copy)]
enum Value<'f> {
    Bool(Expr<'f, bool>),
    Int(Expr<'f, i32>),
    Float(Expr<'f, f32>),
}

use Value::{Bool, Float, Int};

impl Program {
    pub(crate) fn score_mod(self) -> PyResult<ScoreMod> {
        static MADE: Memory<ScoreMod> = LazyLock::new(Mutex::default);
        self.remembered(&MADE, |program, is_valid| {
            ScoreMod::new(|f, score, at| {
                let Some(Float(result)) = program.write(f, Some(score), at) else { return score };
                *is_valid = true;
                result
            })
        })
    }

    pub(crate) fn mask_mod(self) -> PyResult<MaskMod> {
        static MADE: Memory<MaskMod> = LazyLock::new(Mutex::default);
        self.remembered(&MADE, |program, is_valid| {
            MaskMod::new(|f, at| {
                let Some(Bool(result)) = program.write(f, None, at) else { return f.constant(false) };
                *is_valid = true;
                result
            })
        })
    }

    /// Building a function costs more than the rest of a call.
    fn remembered<T: Copy>(
        self,
        memory: &Memory<T>,
        build: impl FnOnce(&Self, &mut bool) -> heedful::Result<T>,
    ) -> PyResult<T> {
        let mut memory = memory.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&function) = memory.get(&self) {
            return Ok(function);
        }
        let mut is_valid = false;
        let function = build(&self, &mut is_valid).or_raise()?;
        if !is_valid {
            return Err(PyValueError::new_err(format!(
                "'{}' is no function that this version of Heedful can read; export the graph again, or upgrade",
                self.text
            )));
        }
        if memory.len() == MOST_REMEMBERED {
            memory.clear();
        }
        memory.insert(self, function);
        Ok(function)
    }

    fn write<'f>(&self, f: &'f Builder, score: Option<Expr<'f, f32>>, at: Indices<'f>) -> Option<Value<'f>> {
        let mut values = Vec::new();
        for step in self.text.split(';') {
            let mut words = step.split(' ');
            let head = words.next()?;
            let operands = words.map(|word| values.get(parsed::<usize>(word)?).copied()).collect::<Option<Vec<_>>>()?;
            values.push(match (head.split_once(':'), &*operands) {
                (Some((name, number)), operands) => self.numbered(f, name, number, operands)?,
                (None, []) => input(head, score, at)?,
                (None, &[a]) => unary(head, a)?,
                (None, &[a, b]) => binary(head, a, b)?,
                (None, &[Bool(condition), a, b]) if head == "select" => select(condition, a, b)?,
                (None, _) => return None,
            });
        }
        values.pop()
    }

    fn numbered<'f>(&self, f: &'f Builder, name: &str, number: &str, operands: &[Value<'f>]) -> Option<Value<'f>> {
        let scalar = || self.scalars.get(parsed::<usize>(number)?).copied();
        let indices = || {
            let index = |value: &Value<'f>| if let Int(index) = *value { Some(index) } else { None };
            operands.iter().map(index).collect::<Option<Vec<_>>>()
        };
        Some(match (name, operands) {
            ("bool", []) => Bool(f.constant(parsed::<u8>(number)? != 0)),
            ("int", []) => Int(f.constant(parsed(number)?)),
            ("float", []) => Float(f.constant(parsed::<f64>(number)? as f32)),
            ("int_scalar", []) => Int(f.argument(scalar()?)),
            ("float_scalar", []) => Float(f.argument(f32::from_bits(scalar()?.cast_unsigned()))),
            ("load_bool", _) => Bool(f.load(parsed(number)?, &indices()?)),
            ("load_int", _) => Int(f.load(parsed(number)?, &indices()?)),
            ("load_float", _) => Float(f.load(parsed(number)?, &indices()?)),
            ("powi", &[Float(a)]) => Float(a.powi(parsed(number)?)),
            _ => return None,
        })
    }
}

fn parsed<T: FromStr>(word: &str) -> Option<T> {
    word.parse().ok()
}

fn input<'f>(name: &str, score: Option<Expr<'f, f32>>, at: Indices<'f>) -> Option<Value<'f>> {
    Some(match name {
        "score" => Float(score?),
        "batch" => Int(at.batch),
        "head" => Int(at.head),
        "query" => Int(at.query),
        "key" => Int(at.key),
        _ => return None,
    })
}

fn unary<'f>(name: &str, a: Value<'f>) -> Option<Value<'f>> {
    Some(match (name, a) {
        ("not", Bool(a)) => Bool(!a),
        ("neg", Int(a)) => Int(-a),
        ("abs", Int(a)) => Int(a.abs()),
        // It says that the function means its integer to have 32 bits, which all have here.
        ("wrap", Int(a)) => Int(a),
        ("to_float", Int(a)) => Float(a.to_f32()),
        ("to_int", Float(a)) => Int(a.to_i32()),
        (_, Float(a)) => Float(match name {
            "neg" => -a,
            "abs" => a.abs(),
            "exp" => a.exp(),
            "exp2" => a.exp2(),
            "log" => a.ln(),
            "log2" => a.log2(),
            "sqrt" => a.sqrt(),
            "tanh" => a.tanh(),
            "sin" => a.sin(),
            "cos" => a.cos(),
            "floor" => a.floor(),
            "ceil" => a.ceil(),
            "trunc" => a.trunc(),
            "round" => a.round_ties_even(),
            "sigmoid" => a.sigmoid(),
            "erf" => a.erf(),
            _ => return None,
        }),
        _ => return None,
    })
}

fn binary<'f>(name: &str, a: Value<'f>, b: Value<'f>) -> Option<Value<'f>> {
    match (a, b) {
        (Bool(a), Bool(b)) => Some(Bool(match name {
            "and" => a & b,
            "or" => a | b,
            "xor" => a ^ b,
            _ => return None,
        })),
        (Int(a), Int(b)) => Some(Int(match name {
            "add" => a + b,
            "sub" => a - b,
            "mul" => a * b,
            "floordiv" => a.floor_div(b),
            "mod" => a.modulo(b),
            "min" => a.min(b),
            "max" => a.max(b),
            "and" => a & b,
            "or" => a | b,
            "xor" => a ^ b,
            "shl" => a << b,
            "shr" => a >> b,
            _ => return compare(name, a, b),
        })),
        (Float(a), Float(b)) => Some(Float(match name {
            "add" => a + b,
            "sub" => a - b,
            "mul" => a * b,
            "div" => a / b,
            "min" => a.min(b),
            "max" => a.max(b),
            "pow" => a.powf(b),
            _ => return compare(name, a, b),
        })),
        (Bool(_) | Int(_) | Float(_), _) => None,
    }
}

fn compare<'f, T: Number>(name: &str, a: Expr<'f, T>, b: Expr<'f, T>) -> Option<Value<'f>> {
    Some(Bool(match name {
        "lt" => a.lt(b),
        "le" => a.le(b),
        "eq" => a.eq(b),
        "ne" => a.ne(b),
        _ => return None,
    }))
}

fn select<'f>(condition: Expr<'f, bool>, a: Value<'f>, b: Value<'f>) -> Option<Value<'f>> {
    match (a, b) {
        (Bool(a), Bool(b)) => Some(Bool(condition.select(a, b))),
        (Int(a), Int(b)) => Some(Int(condition.select(a, b))),
        (Float(a), Float(b)) => Some(Float(condition.select(a, b))),
        (Bool(_) | Int(_) | Float(_), _) => None,
    }
}
