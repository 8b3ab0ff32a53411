//! The connectors for `type: amqp`, `type: mqtt` and `type: tcp` in the `read` and `write` steps of
//! a job file (a pipeline written in YAML). All three have the same options.

/// Defines a module with the reader and writer of one protocol. `$name` is both the `type` in a job
/// file and the Cargo feature. `$module` is the protocol's module in `panewise::io`.
macro_rules! define_connector {
    ($name:literal, $module:ident, $source:ident, $sink:ident) => {
        #[cfg(feature = $name)]
        mod $module {
            use panewise::Result;
            use panewise::io::$module::{$sink, $source};
            use serde::Deserialize;

            use crate::connectors::message_format::MessageFormat;
            use crate::context::Context;
            use crate::reading::Input;
            use crate::rows::Rows;
            use crate::steps::{Reader, Writer};

            /// The options for both reading and writing. `format` says how a message encodes a row,
            /// such as JSON or text.
            #[derive(Deserialize)]
            struct BrokerOptions {
                url: String,
                #[serde(default)]
                format: MessageFormat,
            }

            #[typetag::deserialize(name = $name)]
            impl Reader for BrokerOptions {
                fn read(&self, input: Input<'_>) -> Result<Rows> {
                    input.read($source::new(&self.url, self.format.codec()))
                }
            }

            #[typetag::deserialize(name = $name)]
            impl Writer for BrokerOptions {
                fn write(&self, rows: Rows, _: &Context<'_>) -> Result<()> {
                    // A record is a row that serializes as a map. `decimals` says whether the
                    // format takes decimal numbers as exact JSON numbers or as floats.
                    rows.into_records(self.format.decimals())
                        .write($sink::new(&self.url, self.format.codec()));
                    Ok(())
                }
            }
        }
    };
}

define_connector!("amqp", amqp, AmqpSource, AmqpSink);
define_connector!("mqtt", mqtt, MqttSource, MqttSink);
define_connector!("tcp", tcp, TcpSource, TcpSink);
