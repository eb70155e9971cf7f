//! Evaluates a printed formula, as its reader would.

pub(crate) fn evaluate(formula: &str, variables: &[(char, i64)]) -> i64 {
    match formula.split_once(", where x = ") {
        Some((outer, inner)) => evaluate(outer, &[variables, &[('x', evaluate(inner, variables))]].concat()),
        None => expression(&formula.replace(' ', "").replace('·', "*"), variables),
    }
}

fn expression(text: &str, variables: &[(char, i64)]) -> i64 {
    for operators in ["^", "+-", "*/%"] {
        let mut depth = 0;
        let last = text.rfind(|character| {
            depth += i32::from(character == ')') - i32::from(character == '(');
            depth == 0 && operators.contains(character)
        });
        let Some(at) = last else { continue };
        let (left, right) = (expression(&text[..at], variables), expression(&text[at + 1..], variables));
        return match &text[at..=at] {
            "^" => left ^ right,
            "+" => left + right,
            "-" => left - right,
            "*" => left * right,
            "/" => left / right,
            _ => left % right,
        };
    }
    match variables.iter().find(|(name, _)| text == name.to_string()) {
        Some(&(_, value)) => value,
        None if text.starts_with('(') => expression(&text[1..text.len() - 1], variables),
        None => text.parse().unwrap(),
    }
}
