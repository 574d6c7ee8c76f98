//! Prints values as Python's `json.dumps` and `str` do, since models were trained on that text.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

/// The template filter `tojson`, which takes the keyword arguments of `json.dumps`.
pub(super) fn tojson(value: &minijinja::Value, arguments: Kwargs) -> Result<String, Error> {
    let options = Options::parse(&arguments)?;
    let value = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    Ok(print(&value, options))
}

/// The template filter `string`.
pub(super) fn string(value: &minijinja::Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    if is_float && let Ok(float) = f64::try_from(value.clone()) {
        return python_float(float);
    }
    value.to_string()
}

/// Prints `value` as `json.dumps(value, ensure_ascii=False)` does.
pub(crate) fn dumps(value: &Value) -> String {
    print(value, Options::default())
}

/// The keyword arguments of `json.dumps`.
#[derive(Default)]
struct Options {
    indent: Option<usize>,
    separators: Option<Separators>,
    sort_keys: bool,
    ensure_ascii: bool,
}

struct Separators {
    between_items: String,
    after_key: String,
}

impl Options {
    fn parse(arguments: &Kwargs) -> Result<Self, Error> {
        let separators: Option<minijinja::Value> = arguments.get("separators")?;
        let indent = arguments.get("indent")?;
        let sort_keys: Option<bool> = arguments.get("sort_keys")?;
        let ensure_ascii: Option<bool> = arguments.get("ensure_ascii")?;
        arguments.assert_all_used()?;

        Ok(Self {
            indent,
            separators: separators.as_ref().and_then(Separators::parse),
            sort_keys: sort_keys.unwrap_or(false),
            ensure_ascii: ensure_ascii.unwrap_or(false),
        })
    }

    fn item_separator(&self) -> &str {
        match &self.separators {
            Some(separators) => &separators.between_items,
            None if self.indent.is_some() => ",",
            None => ", ",
        }
    }

    fn key_separator(&self) -> &str {
        match &self.separators {
            Some(separators) => &separators.after_key,
            None => ": ",
        }
    }
}

impl Separators {
    fn parse(pair: &minijinja::Value) -> Option<Self> {
        Some(Self {
            between_items: pair.get_item_by_index(0).ok()?.to_string(),
            after_key: pair.get_item_by_index(1).ok()?.to_string(),
        })
    }
}

fn print(value: &Value, options: Options) -> String {
    let mut printer = Printer {
        options,
        text: String::new(),
    };
    printer.value(value, 0);
    printer.text
}

struct Printer {
    options: Options,
    text: String,
}

impl Printer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.array(items, depth),
            Value::Object(entries) => self.object(entries.iter().collect(), depth),
            Value::Number(number)
                if number.is_f64()
                    && let Some(float) = number.as_f64() =>
            {
                self.text += &python_float(float);
            }
            Value::String(_) if self.options.ensure_ascii => self.ascii_only(&value.to_string()),
            other => self.text += &other.to_string(),
        }
    }

    fn array(&mut self, items: &[Value], depth: usize) {
        self.text.push('[');
        for (index, item) in items.iter().enumerate() {
            self.begin_item(index, depth + 1);
            self.value(item, depth + 1);
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(']');
    }

    fn object(&mut self, mut entries: Vec<(&String, &Value)>, depth: usize) {
        if self.options.sort_keys {
            entries.sort_by_key(|(key, _)| *key);
        }

        self.text.push('{');
        for (index, (key, value)) in entries.iter().enumerate() {
            self.begin_item(index, depth + 1);
            self.value(&Value::from(key.as_str()), depth + 1);
            self.text += self.options.key_separator();
            self.value(value, depth + 1);
        }
        if !entries.is_empty() {
            self.new_line(depth);
        }
        self.text.push('}');
    }

    fn begin_item(&mut self, index: usize, depth: usize) {
        if index > 0 {
            self.text += self.options.item_separator();
        }
        self.new_line(depth);
    }

    /// Starts an indented line, unless everything goes on one line.
    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.options.indent {
            self.text.push('\n');
            self.text += &" ".repeat(width * depth);
        }
    }

    /// Writes `json` with `\uXXXX` in place of each UTF-16 unit that comes after `~`.
    fn ascii_only(&mut self, json: &str) {
        for unit in json.encode_utf16() {
            if unit < 0x7f {
                self.text.push(char::from(unit as u8));
            } else {
                self.text += &format!("\\u{unit:04x}");
            }
        }
    }
}

/// Prints a float as Python does. Rust's `Debug` switches to exponents at the same sizes, but
/// writes `1e-5` for Python's `1e-05`.
fn python_float(float: f64) -> String {
    let text = format!("{float:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}
