//! Assembling a shader from WGSL files, which may use a few directives at the start of a line.
//!
//! | Directive | Effect |
//! |---|---|
//! | `@if(FLAG) …`, `@if(!FLAG) …` | keeps or drops the line, with the block that it opens |
//! | `@unroll(n < COUNT) {` | repeats the block with `n` a constant, since only such indices keep an array in registers |
//! | `@repeat(n < COUNT) {` | the same, or under the flag `ROLLED` a loop that no driver can unroll |
//! | `@argument(name: type)` | declares the number `params.name` |
//! | `@buffer(name: type)` | declares the `Tensor` `params.name`, and the array `name_buffer` that holds it |
//! | `@input(name)`, `@output(name)` | declare a tensor with accessors: see `parts/input.wgsl` and `parts/output.wgsl` |
//! | `@summed(name)` | declares a tensor that many threads add to: see `parts/summed.wgsl` |
//! | `@gradient(name)` | declares the gradient of an input, which is added to: see `functions/gradient.wgsl` |
//!
//! A block ends at the first `}` that is alone on its line and indented like its start.

use std::fmt::{self, Write};

const INPUT: &str = include_str!("shaders/parts/input.wgsl");
const OUTPUT: &str = include_str!("shaders/parts/output.wgsl");
const SUMMED: &str = include_str!("shaders/parts/summed.wgsl");
const GRADIENT: &str = include_str!("shaders/functions/gradient.wgsl");

/// A constant that the host chooses.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Constant {
    Flag(bool),
    Count(u32),
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Count(count) => write!(f, "{count}u"),
        }
    }
}

/// Plain WGSL, and what it must be given. Binding 0 is `params`: the tensors' layouts and then the numbers.
#[derive(Debug, Default)]
pub struct Shader {
    /// The text.
    pub source: String,
    /// The names of bindings 1 and up.
    pub tensors: Vec<String>,
    /// The name and the type of each.
    pub(crate) numbers: Vec<(String, String)>,
    constants: Vec<(&'static str, Constant)>,
}

impl Shader {
    /// # Panics
    /// On a malformed directive. The files are ours, and a test assembles every kernel.
    pub(crate) fn assemble(files: &[&str], constants: Vec<(&'static str, Constant)>) -> Self {
        let declared: String = constants.iter().map(|(name, value)| format!("const {name} = {value};\n")).collect();
        let mut shader = Self { constants, ..Self::default() };
        files.iter().for_each(|file| shader.expand_file(file));
        // WGSL's own directives must come before any declaration.
        shader.emit(declared);

        let tensors = shader.tensors.iter().map(|name| format!("{name}: Tensor, "));
        let fields: String =
            tensors.chain(shader.numbers.iter().map(|(name, kind)| format!("{name}: {kind}, "))).collect();
        shader.emit(format_args!("struct Params {{ {fields}}}\n@group(0) @binding(0) var<uniform> params: Params;"));
        shader
    }

    fn expand_file(&mut self, file: &str) {
        self.expand(&file.lines().collect::<Vec<_>>());
    }

    fn expand(&mut self, mut lines: &[&str]) {
        while let [line, after @ ..] = lines {
            let code = line.trim_start();
            let is_block =
                ["@if(", "@unroll(", "@repeat("].iter().any(|start| code.starts_with(start)) && code.ends_with('{');
            let end = format!("{}}}", &line[..line.len() - code.len()]);
            let length = is_block.then(|| after.iter().position(|line| *line == end).expect("a block ends") + 1);
            let (block, rest) = after.split_at(length.unwrap_or(0));
            self.statement(code, block);
            lines = rest;
        }
    }

    /// `block` is the rest of what `code` opens, if that is a directive.
    fn statement(&mut self, code: &str, block: &[&str]) {
        let directive = code.strip_prefix('@').and_then(|rest| rest.split_once('('));
        match directive.and_then(|(name, rest)| Some((name, rest.split_once(')')?))) {
            Some(("if", (condition, rest))) => {
                let Constant::Flag(flag) = self.constant(condition.trim_start_matches('!')) else {
                    panic!("{condition} is no flag")
                };
                if flag != condition.starts_with('!') {
                    self.statement(rest.trim_start(), block);
                }
            }
            Some((directive @ ("unroll" | "repeat"), (range, _))) => {
                let (index, count) = range.split_once(" < ").expect("a range is `index < count`");
                let Constant::Count(count) = self.constant(count) else { panic!("{count} is no count") };
                if directive == "repeat" && matches!(self.constant("ROLLED"), Constant::Flag(true)) {
                    self.emit(format_args!("for (var {index} = 0u; {index} < {count}u + params.zero; {index}++) {{"));
                    return self.expand(block);
                }
                for nth in 0..count {
                    self.emit(format_args!("{{ const {index} = {nth}u;"));
                    self.expand(block);
                }
            }
            Some(("argument", (declaration, _))) => {
                let (name, kind) = typed(declaration);
                self.numbers.push((name.into(), kind.into()));
            }
            Some(("buffer", (declaration, _))) => {
                let (name, cell) = typed(declaration);
                self.tensors.push(name.into());
                // wgpu lets inputs share a buffer with an output only if all are bound as writable.
                let binding = format!("@group(0) @binding({}) var<storage, read_write>", self.tensors.len());
                self.emit(format_args!("{binding} {name}_buffer: array<{cell}>;"));
            }
            Some(("input", (name, _))) => self.expand_file(&INPUT.replace("NAME", name)),
            Some(("output", (name, _))) => self.expand_file(&OUTPUT.replace("NAME", name)),
            Some(("summed", (name, _))) => self.expand_file(&SUMMED.replace("NAME", name)),
            Some(("gradient", (name, _))) => self.expand_file(&GRADIENT.replace("NAME", name)),
            _ if code.is_empty() || code.starts_with("//") => {}
            _ => {
                self.emit(code);
                self.expand(block);
            }
        }
    }

    fn constant(&self, name: &str) -> Constant {
        let named = || self.constants.iter().find(|constant| constant.0 == name).map(|constant| constant.1);
        name.parse().map(Constant::Count).ok().or_else(named).unwrap_or_else(|| panic!("there is no constant {name}"))
    }

    fn emit(&mut self, line: impl fmt::Display) {
        writeln!(self.source, "{line}").expect("a string takes any text");
    }
}

fn typed(declaration: &str) -> (&str, &str) {
    declaration.split_once(": ").expect("a declaration is `name: type`")
}
